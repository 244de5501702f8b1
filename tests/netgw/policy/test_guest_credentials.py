"""What counts as a credential of the guest's own."""

import base64
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.policy import Host
from caisson_netgw.policy import guest_credentials
from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.policy.secret import Secret
from caisson_netgw.protocols.http import HttpRequest, field
from caisson_proto.vault.v1.gateway_pb2 import GrantedSecret

HELD = "caisson_placeholder_" + "a" * 32
MADE_UP = "caisson_placeholder_" + "b" * 32
OWN = "ghp_" + "Zy9" * 12
SCOPE = "20300101/us-east-1/s3/aws4_request"
BINDING = {"header": "X-Shop: {}", "in_query": ["appid"], "in_path": ["/bot{}", "/file/bot{}"]}


def basic(login):
    return f"Authorization: Basic {base64.b64encode(login.encode()).decode()}"


def aws(key_id):
    return f"AWS4-HMAC-SHA256 Credential={key_id}/{SCOPE}, SignedHeaders=host, Signature={'f' * 64}"


def request(text):
    """A target, or header lines."""
    lines = [] if text.startswith("/") else text.encode("latin-1").split(b"\n")
    fields = [field(*line.split(b": ", 1)) for line in lines]
    return HttpRequest(b"GET", b"/" if lines else text.encode("latin-1"), b"1.1", fields)


def passes(text, host="api.test", overwritten=()):
    secret = Secret(GrantedSecret(name="T", binding={"hosts": [host], **BINDING}), HELD)
    with suppress(Refusal):
        guest_credentials.check(request(text), Host(host), [secret], {HELD.encode()}, overwritten)
        return True
    return False


@pytest.mark.parametrize(
    "text",
    [
        *(f"Authorization: {form}{HELD}" for form in ("", "Bearer ", "Token token=", "ApiKey me:")),
        *map(basic, (f"x-access-token:{HELD}", f"AC{'0' * 32}:{HELD}", f"me@example.com:{HELD}")),
        *map(basic, (f"{HELD}:", f"{HELD}:x-oauth-basic", f":{HELD}")),
        f"Authorization: {aws(HELD)}",
        *("Authorization: ", f"Authorization: Basic {HELD}"),
        f"X-Api-Key: {HELD}\nIdempotency-Key: {OWN}\nX-CSRF-Token: {OWN}\nSec-WebSocket-Key: {OWN}",
        f"/?appid={HELD}&pageToken={OWN}&key=name&continuation-token={OWN}&author=me",
        f"/?X-Amz-Credential={HELD}%2F{SCOPE}&X-Amz-Signature={'f' * 64}",
        *(f"/bot{HELD}/getMe", f"/file/bot{HELD}/photo", "/", "/other/bot1"),
    ],
)
def test_placeholders_and_what_is_no_credential_pass(text):
    assert passes(text)


@pytest.mark.parametrize(
    "text",
    [
        *(f"{name}: {OWN}" for name in ("Authorization", "X-API-Key", "x_api_key", "api-key")),
        *(
            f"{name}: {OWN}"
            for name in ("Private-Token", "X-Goog-Api-Key", "X-Auth-Token", "X-Shop")
        ),
        *(
            f"Authorization: {form}"
            for form in (f"Bearer {OWN}, {HELD}", f"{OWN} {HELD}", aws("AK"))
        ),
        f"Authorization: Bearer {HELD}\nAuthorization: Bearer {OWN}",
        f"Authorization: {aws(HELD)}, Credential=AK/{SCOPE}",
        *map(basic, ("me:pw", f"{HELD}:{OWN}", f"{OWN}:{HELD}", f"me:{OWN} {HELD}")),
        *(f"Authorization: Basic {login} {HELD}" for login in ("bWU6cHc=", "bWU6.c Hc=")),
        *(basic(f"me:{MADE_UP}"), f"X-Api-Key: {MADE_UP}", f"/?password={MADE_UP}"),
        *(f"/?a=b&{name}={OWN}" for name in ("access_token", "%61pi_key", "APPID", "api.key[]")),
        *(f"/?a=b;private_token={OWN}", f"/?X-Amz-Credential=AK/{SCOPE}", "/?AWSAccessKeyId=AK"),
        *(f"{start}1:abc/send" for start in ("/bot", "/BOT", "/%62ot", "//bot", "/file/bot")),
        *(f"/bot{HELD}/../bot1:abc/send", f"/bot1:abc/{HELD}", f"/bot{HELD}1:abc"),
    ],
)
def test_a_guest_s_own_is_refused(text):
    assert not passes(text)


def test_key_is_a_credential_at_google_and_a_header_that_is_replaced_is_none():
    assert not passes(f"/?key={OWN}", "maps.googleapis.com")
    assert not passes(f"/?%24key={OWN}", "maps.googleapis.com")
    assert passes("X-Shop: dummy", overwritten=[b"x-shop"])


def test_only_cookies_that_hold_a_placeholder_stay():
    sent = request(
        f"Cookie: a=1; session={HELD}\nCookie: b={OWN}; c={OWN}{HELD}; {OWN}; d={MADE_UP}"
    )
    assert guest_credentials.drop_cookies(sent, {HELD.encode()})
    assert sent.values[b"cookie"] == f"session={HELD}".encode()
    assert not guest_credentials.drop_cookies(sent, {HELD.encode()})


@given(*[st.lists(st.sampled_from([HELD, " ", ",", "=", ":", "/", '"', "Bearer", "\xff"]))] * 2)
def test_nothing_around_a_key_excuses_it(before, after):
    text = "".join([*before, OWN, *after])
    assert not passes(f"Authorization: {text}")
    assert not passes(f"/?api_key={text}")
