"""A token server that checks what RFC 6749 and the documents of GitHub and Google require."""

import base64
import functools
import json
import re
import secrets
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote_plus

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.testbed import addresses, http1
from tests.support.testbed.listening import Listening
from tests.support.testbed.messages import Response
from tests.support.testbed.web import server_context

CLIENT_ID = "urn:shop client"
APP_ID, INSTALLATION_ID = 4242, 77
ACCOUNT = "robot@shop.iam.gserviceaccount.com"


@functools.cache
def _key():
    return rsa.generate_private_key(65537, 2048)


def _pem(form):
    plain = serialization.NoEncryption()
    return _key().private_bytes(serialization.Encoding.PEM, form, plain).decode()


def _json(status, **fields):
    return Response(json.dumps(fields).encode(), status, {"Content-Type": "application/json"})


class TokenServer:
    def __init__(self, origin):
        self.origin = origin
        self.client_secret = f"cs+/:{secrets.token_hex(12)}"
        self.refresh_token = f"rt-{secrets.token_hex(12)}"
        self.lifetime = 3600
        self.requests = []
        # Each token, and what it was asked for with.
        self.tokens = []
        self.asked = []
        # A spent refresh token came again. A real server then revokes them all.
        self.reused = False
        # Takes a request and its answer, and gives the answer to send.
        self.tamper = lambda request, response: response
        self._spent = set()
        self._lock = threading.Lock()

    def secret(self, kind, **options):
        """The value and the options for a secret of that kind."""
        oauth = {"token_url": f"{self.origin}/token", "client_id": CLIENT_ID}
        pair = {"client_secret": self.client_secret, "refresh_token": self.refresh_token}
        app = {"app_id": APP_ID, "installation_id": INSTALLATION_ID, "api_url": self.origin}
        key_file = {
            "type": "service_account",
            "private_key_id": "k1",
            "private_key": _pem(serialization.PrivateFormat.PKCS8),
            "client_email": ACCOUNT,
            "token_uri": f"{self.origin}/token",
        }
        value, usual = {
            "oauth-client": (self.client_secret, oauth),
            "oauth-refresh": (json.dumps(pair), oauth),
            "github-app": (_pem(serialization.PrivateFormat.TraditionalOpenSSL), app),
            "google": (json.dumps(key_file, indent=2), {"scope": "cloud-platform"}),
        }[kind]
        return value, {name: str(option) for name, option in (usual | options).items()}

    @property
    def lasting(self):
        """Parts of every credential that must stay in the vault."""
        lines = [_pem(form).splitlines()[5] for form in _PEM_FORMS]
        return [self.client_secret, self.refresh_token, *self._spent, *lines]

    def __call__(self, request):
        with self._lock:
            self.requests.append(request)
            try:
                response = self._answer(request)
            except jwt.InvalidTokenError as error:
                response = _json(400, error="invalid_grant", error_description=str(error))
        return self.tamper(request, response)

    def _answer(self, request):
        if request.sent_method != "POST":
            return _json(405)
        if request.target == f"/app/installations/{INSTALLATION_ID}/access_tokens":
            return self._github(request)
        if request.target != "/token":
            return _json(404)
        pairs = parse_qsl(request.body.decode(), strict_parsing=True)
        form = dict(pairs)
        is_form = request.header("content-type").startswith("application/x-www-form-urlencoded")
        if not is_form or len(form) < len(pairs):
            return _json(400, error="invalid_request")
        grant = form.get("grant_type")
        if grant == "urn:ietf:params:oauth:grant-type:jwt-bearer":
            return self._google(form["assertion"])
        login = form.get("client_id"), form.get("client_secret")
        if basic := request.header("authorization").removeprefix("Basic "):
            if "client_secret" in form:
                return _json(400, error="invalid_request")
            login = tuple(map(unquote_plus, base64.b64decode(basic).decode().split(":")))
        if login != (CLIENT_ID, self.client_secret):
            return _json(401, error="invalid_client", error_description=f"Not {login}")
        if grant == "client_credentials":
            return self._bearer(form)
        if grant != "refresh_token":
            return _json(400, error="unsupported_grant_type")
        self.reused |= form["refresh_token"] in self._spent
        if self.reused or form["refresh_token"] != self.refresh_token:
            return _json(400, error="invalid_grant")
        self._spent.add(self.refresh_token)
        self.refresh_token = f"rt-{secrets.token_hex(12)}"
        return self._bearer(form, refresh_token=self.refresh_token)

    def _github(self, request):
        if not request.header("user-agent"):
            return _json(403, message="A User-Agent is required")
        signed = re.fullmatch(r"Bearer (\S+)", request.header("authorization"))[1]
        claims = _claims(signed)
        if str(claims["iss"]) != str(APP_ID) or claims["exp"] > time.time() + 600:
            return _json(401, message="Bad issuer, or an expiry too far ahead")
        expiry = datetime.fromtimestamp(time.time() + self.lifetime, UTC)
        token = self._issue(json.loads(request.body))
        return _json(201, token=token, expires_at=f"{expiry:%Y-%m-%dT%H:%M:%SZ}")

    def _google(self, assertion):
        claims = _claims(assertion, audience=f"{self.origin}/token")
        known = jwt.get_unverified_header(assertion)["kid"] == "k1" and claims["iss"] == ACCOUNT
        if not known or claims["exp"] - claims["iat"] > 3600:
            return _json(400, error="invalid_grant")
        if not all(scope.startswith("https://") for scope in claims["scope"].split(" ")):
            return _json(400, error="invalid_scope")
        return self._bearer(claims)

    def _bearer(self, asked, **more):
        token = self._issue(asked)
        return _json(200, access_token=token, token_type="Bearer", expires_in=self.lifetime, **more)

    def _issue(self, asked):
        self.asked.append(asked)
        self.tokens.append(f"at-{secrets.token_hex(16)}")
        return self.tokens[-1]


_PEM_FORMS = serialization.PrivateFormat.PKCS8, serialization.PrivateFormat.TraditionalOpenSSL


def _claims(signed, **checks):
    options = {"require": ["iat", "exp", "iss"], "verify_iss": False}
    return jwt.decode(signed, _key().public_key(), ["RS256"], options=options, **checks)


@contextmanager
def token_server(certificate, address):
    """At `api.test` on a free port, in the namespace that the calling thread is in."""
    context = server_context(certificate, ["http/1.1"])
    with socket.create_server((address, 0)) as free:
        port = free.getsockname()[1]
    server = TokenServer(f"https://api.test:{port}")

    def serve(connection):
        with context.wrap_socket(connection, server_side=True) as tls, tls.makefile("rb") as reader:
            stream = SimpleNamespace(address=address, tls=True, send=tls.sendall, reader=reader)
            http1.serve(stream, server)

    with Listening() as listening:
        listening.tcp(address, port, serve)
        yield server


@contextmanager
def token_host(internet):
    with ExitStack() as stack:
        with internet.hosts.entered():
            server = stack.enter_context(token_server(internet.web.certificate, addresses.API))
        yield server
