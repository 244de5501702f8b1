from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.cluster.certificates import ClusterAuthority, new_key, public_key_of
from caisson_lib.cluster.credentials import Credentials
from caisson_lib.cluster.identity import NAME, Identity, Kind
from caisson_lib.cluster.join_token import decode_token, encode_token
from caisson_lib.rpc.transport import worker_address
from caisson_lib.settings.cluster import grpc_target

AUTHORITY, KEY = ClusterAuthority.new(), new_key()


def credentials(identity):
    certificate = AUTHORITY.certify(identity, public_key_of(KEY), timedelta(hours=1))
    return Credentials(AUTHORITY.certificate, certificate, KEY)


TOKEN = credentials(Identity(Kind.JOIN, "abc"))


@given(st.from_regex(NAME, fullmatch=True), st.integers(0, 2**31))
def test_a_worker_cannot_name_itself_into_another_identity(name, generation):
    identity = Identity(Kind.WORKER, name, generation)
    assert credentials(identity).info.identity == identity


@pytest.mark.parametrize("name", ["x.api", "worker", "a.b.worker", "root", "api.caisson.internal"])
def test_other_names_are_no_members(name):
    with pytest.raises(ValueError, match=r"no member|not a valid"):
        Identity.parse(f"{name}.caisson.internal")


@given(st.integers(0, 2000), st.sampled_from(["\r\n", " ", "\n\n\t"]))
def test_a_token_survives_wrapping_but_not_cutting(at, space):
    text = encode_token(TOKEN)
    assert decode_token(space + text[:at] + space + text[at:] + space) == TOKEN
    with pytest.raises(ValueError, match="not a whole join token"):
        decode_token(text[: min(at, len(text) - 8)])


def test_a_workers_own_files_are_no_token():
    with pytest.raises(ValueError, match="not a whole join token"):
        decode_token(encode_token(credentials(Identity(Kind.WORKER, "a"))))


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("Vault.Example.test", "dns:///vault.example.test:1"),
        (" 10.0.0.1 , 10.0.0.2:9, ", "ipv4:10.0.0.1:1,10.0.0.2:9"),
        ("[fd00::1]:9", "ipv6:[fd00::1]:9"),
    ],
)
def test_addresses_as_people_write_them(text, target):
    assert grpc_target(text, 1) == target


@given(st.text() | st.sampled_from(["unix:/run/x.sock", "unix-abstract:x", "a@b", "a,b", "a:0"]))
def test_a_worker_gives_a_network_address_or_none(text):
    try:
        address = worker_address("a", text, 1)
    except ValueError:
        return
    assert address.startswith(("a@dns:///", "a@ipv4:", "a@ipv6:")) and address.count("@") == 1
