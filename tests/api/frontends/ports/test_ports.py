"""Which requests are for a port, and what passes between a client and a guest."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_api.frontends.ports import headers
from caisson_api.model import links
from caisson_api.model.port_target import PortTarget, target_of
from caisson_api.model.tokens import Claim, Purpose, derive
from caisson_lib.base.errors import CaissonError

KEY, DOMAIN = b"k" * 32, "ports.test"
NAMED, ROUTED = PortTarget("box", 8000), PortTarget("box", 8000, by_name=False)
API_KEY = b"caisson_" + b"a" * 64


@given(st.from_regex(r"[a-z0-9]{1,40}", fullmatch=True), st.integers(1, 49000), st.booleans())
def test_a_ports_host_name_always_means_that_port(sandbox_id, port, shouted):
    host = f"{port}-{sandbox_id}.{DOMAIN}.:443"
    asked = {"host": host.upper() if shouted else host, "caisson-sandbox-port": "1"}
    assert target_of(asked, DOMAIN) == PortTarget(sandbox_id, port)


@pytest.mark.parametrize("host", [DOMAIN, f"8000-box.{DOMAIN}.evil", f"a.8000-box.{DOMAIN}", ""])
def test_other_host_names_are_the_apis(host):
    assert target_of({"host": host}, DOMAIN) is None


@pytest.mark.parametrize("port", ["0", "65536", "-1", "08", "8e3", ""])
def test_a_bad_port_is_refused(port):
    with pytest.raises(CaissonError, match="1 to 65535"):
        target_of({"e2b-sandbox-id": "box", "e2b-sandbox-port": port}, DOMAIN)


@given(st.text(max_size=80))
def test_a_link_opens_one_port_for_a_time(forgery):
    genuine = derive(KEY, Purpose.LINK, Claim(links.subject(NAMED, 1000, "n"), "key_1"))
    assert links.valid_token(KEY, NAMED, genuine, 400)[1:] == ("key_1", NAMED, 1000)
    assert not links.valid_token(KEY, NAMED, genuine, 1000)
    assert not links.valid_token(KEY, PortTarget("box", 8001), genuine, 400)
    assert not links.valid_token(KEY, NAMED, genuine.replace("-1000~", "-9000~"), 400)
    assert not links.valid_token(KEY, NAMED, genuine.replace("key_1", "key_2"), 400)
    assert not links.valid_token(KEY, NAMED, f"{forgery}-1000~{forgery}_{forgery}", 400)


def test_another_sandboxs_page_cannot_use_the_cookie():
    own = {"host": f"8000-box.{DOMAIN}", "origin": f"https://8000-box.{DOMAIN}"}
    assert links.may_use_cookie("POST", own, "https")
    assert not links.may_use_cookie("POST", own | {"origin": f"https://80-other.{DOMAIN}"}, "https")
    image = {"sec-fetch-site": "same-site", "sec-fetch-dest": "image"}
    assert not links.may_use_cookie("GET", image, "https")
    plain = own | {"origin": f"http://8000-box.{DOMAIN}"}
    assert links.may_use_cookie("POST", plain, "http")
    assert not links.may_use_cookie("POST", plain, "https")


@pytest.mark.parametrize("target", [NAMED, ROUTED])
def test_no_credential_of_caissons_reaches_a_guest(target):
    sent = [
        (b"authorization", b"Bearer " + API_KEY),
        (b"x-access-token", derive(KEY, Purpose.ACCESS, Claim("box", "key_1")).encode()),
        (b"caisson-port-token", b"t"),
        (b"cookie", b"caisson_link=pass; theme=dark"),
        (b"x-app-token", b"the app's own"),
    ]
    passed = dict(headers.for_guest(sent, target, "", "https"))
    assert passed[b"x-app-token"] and not passed.keys() & dict(sent[:3]).keys()
    assert passed.get(b"cookie") == (b"theme=dark" if target.by_name else None)


def test_a_guest_sets_nothing_beyond_its_own_origin():
    reply = [
        (b"set-cookie", b"a=1; Domain=ports.test; Path=/"),
        (b"set-cookie", b"caisson_link=planted"),
        (b"access-control-allow-origin", b"*"),
        (b"clear-site-data", b'"*"'),
    ]
    own = headers.for_client(200, reply, NAMED)[1:]
    assert own == [(b"set-cookie", b"a=1; Path=/"), reply[2]]
    assert headers.for_client(200, reply, ROUTED)[1:] == headers.INERT
