"""What to ask a token server, and what its answer means. No I/O."""

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote_plus, urlencode

from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.hashes import SHA256

from caisson_proto.api.v1.secret_pb2 import Binding
from caisson_vault.model import credentials
from caisson_vault.model.credentials import Credential, token_url
from caisson_vault.model.kinds import rsa_key
from caisson_vault.model.secrets import MAX_VALUE_BYTES

_TOKEN = re.compile(rf"[!-~]{{8,{MAX_VALUE_BYTES}}}")
_REFRESH_TOKEN = re.compile(rf"[ -~]{{1,{MAX_VALUE_BYTES}}}")
_COMMON_HEADERS = {"Accept": "application/json", "User-Agent": "caisson-vault"}
_GOOGLE_SCOPES = "https://www.googleapis.com/auth/"
_FORM = "application/x-www-form-urlencoded"
# For a server that does not say.
_USUAL_SECONDS = 900
_LIFETIMES = 2, 86400
# Nothing else of an error is passed on, as it may quote the request. RFC 6749, section 5.2.
_OAUTH_ERRORS = (
    *("invalid_request", "invalid_client", "invalid_grant", "unauthorized_client"),
    *("unsupported_grant_type", "invalid_scope", "invalid_target", "access_denied"),
)


@dataclass(frozen=True)
class TokenRequest:
    url: str
    headers: dict[str, str] = field(repr=False)
    body: bytes = field(repr=False)


class Minted(NamedTuple):
    # To be stored even with an error, since a refresh token may have been replaced.
    credential: Credential
    error: str = ""


def token_request(binding: Binding, credential: Credential, now: float) -> TokenRequest:
    options, fields = binding.options, credential.fields
    if binding.kind == credentials.GITHUB_APP:
        return _for_github(options, fields, int(now))
    url, headers = token_url(binding, credential), {**_COMMON_HEADERS, "Content-Type": _FORM}
    if binding.kind == credentials.GOOGLE:
        form = _google_form(options, fields, int(now))
    else:
        form = {"grant_type": "client_credentials"}
        if binding.kind == credentials.OAUTH_REFRESH:
            form = {"grant_type": "refresh_token", "refresh_token": fields["refresh_token"]}
        form |= {
            name: options[name] for name in ("scope", "audience", "resource") if name in options
        }
        client, secret = options["client_id"], fields.get("client_secret")
        if secret and options.get("client_auth", "").lower() != "post":
            login = f"{quote_plus(client)}:{quote_plus(secret)}".encode()
            headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        else:
            form |= {"client_id": client} | ({"client_secret": secret} if secret else {})
    return TokenRequest(url, headers, urlencode(form).encode())


def _for_github(options: Mapping[str, str], fields: Mapping[str, str], now: int) -> TokenRequest:
    app = options["app_id"]
    # GitHub refuses one that is dated ahead of its own clock, or ends over ten minutes after.
    claims = {"iat": now - 60, "exp": now + 480, "iss": int(app) if app.isdigit() else app}
    asked: dict[str, object] = {}
    if "repositories" in options:
        asked["repositories"] = _items(options["repositories"])
    if "permissions" in options:
        asked["permissions"] = dict(
            re.findall(r"(\w+) *[:=] *(\w+)", options["permissions"].lower())
        )
    headers = _COMMON_HEADERS | {
        "Accept": "application/vnd.github+json",
        "Authorization": f"Bearer {_jwt(claims, fields['private_key'])}",
        "Content-Type": "application/json",
    }
    api = options.get("api_url", "https://api.github.com").rstrip("/")
    url = f"{api}/app/installations/{options['installation_id']}/access_tokens"
    return TokenRequest(url, headers, json.dumps(asked).encode())


def _google_form(options: Mapping[str, str], fields: Mapping[str, str], now: int) -> dict[str, str]:
    scopes = [
        scope
        if "://" in scope or scope in ("openid", "email", "profile")
        else _GOOGLE_SCOPES + scope
        for scope in _items(options["scope"])
    ]
    claims: dict[str, object] = {
        "iss": fields["client_email"],
        "scope": " ".join(scopes),
        "aud": fields["token_uri"],
        "iat": now,
        "exp": now + 3600,
    }
    if "subject" in options:
        claims["sub"] = options["subject"]
    return {
        "grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer",
        "assertion": _jwt(claims, fields["private_key"], fields.get("private_key_id")),
    }


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _jwt(claims: Mapping[str, object], pem: str, key_id: str | None = None) -> str:
    def encoded(data: bytes) -> bytes:
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    header = {"alg": "RS256", "typ": "JWT"} | ({"kid": key_id} if key_id else {})
    signed = b".".join(encoded(json.dumps(part).encode()) for part in (header, claims))
    return (signed + b"." + encoded(rsa_key(pem).sign(signed, PKCS1v15(), SHA256()))).decode()


def read_answer(kind: str, old: Credential, status: int, body: bytes, now: float) -> Minted:
    """`now` is from before the request, so that a token is never taken to last too long."""
    try:
        answer = json.loads(body)
    except (ValueError, RecursionError):
        answer = None
    answer = answer if isinstance(answer, dict) else {}
    if not 200 <= status < 300 or answer.get("error"):
        return Minted(old, _refusal(status, answer.get("error")))
    kept = old
    if kind == credentials.OAUTH_REFRESH and _is(_REFRESH_TOKEN, answer.get("refresh_token")):
        kept = replace(old, fields=old.fields | {"refresh_token": answer["refresh_token"]})
    token = answer.get("token" if kind == credentials.GITHUB_APP else "access_token", "")
    if not _is(_TOKEN, token):
        return Minted(kept, "The token server's answer holds no usable token.")
    lasting = [
        c.fields.get(name) for c in (old, kept) for name in ("client_secret", "refresh_token")
    ]
    if any(len(each) >= 8 and each in token for each in filter(None, lasting)):
        return Minted(kept, "The token server gave the lasting credential itself as the token.")
    shortest, longest = _LIFETIMES
    expiry = now + max(shortest, min(longest, _lifetime(answer, now)))
    if token != old.token:
        kept = replace(kept, previous=old.token, previous_expire_time=old.expire_time)
    return Minted(replace(kept, token=token, mint_time=now, expire_time=expiry))


def _is(pattern: re.Pattern[str], value: object) -> bool:
    return isinstance(value, str) and bool(pattern.fullmatch(value))


def _lifetime(answer: Mapping[str, Any], now: float) -> float:
    try:
        if "expires_in" in answer:
            return int(answer["expires_in"])
        return datetime.fromisoformat(answer["expires_at"]).timestamp() - now
    except (KeyError, TypeError, ValueError, OverflowError):
        return _USUAL_SECONDS


def _refusal(status: int, error: object) -> str:
    if 300 <= status < 400:
        return f"The token server redirects ({status}), and is not followed. Give its final URL."
    code = f" ({error})" if error in _OAUTH_ERRORS else ""
    advice = (
        "Try again" if status >= 500 or status == 429 else "Check the secret's value and options"
    )
    return f"The token server answered {status}{code}. {advice}."
