from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from hypothesis import given
from hypothesis import strategies as st

from caisson_host.trial.certificates import Authority
from caisson_lib.base.home import Home
from caisson_lib.settings import SettingsError, parse_settings
from caisson_lib.settings.key_pair import KeyPair, key_pair_to_serve

END = b"-----END CERTIFICATE-----"


def api(text):
    return parse_settings(Home(Path("/absent")), f"[api]\n{text}", {}).api


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"), "authority")


@pytest.fixture(scope="module")
def pair(authority):
    both = authority.issue(["a.test"]).read_bytes()
    return KeyPair.parse(both + authority.root.read_bytes(), both)


def test_files_are_taken_as_other_tools_write_them(pair):
    assert pair.certificate.count(END) == 2 and b"KEY" not in pair.certificate
    assert "KEY" not in repr(pair)
    for dress in (
        lambda pem: b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"),
        lambda pem: b"Bag Attributes\n    friendlyName: a-b\n" + pem.rstrip(),
        lambda pem: pem + b"\n# renewed 2026-01-01\n",
    ):
        assert KeyPair.parse(dress(pair.certificate), dress(pair.key)) == pair
    assert KeyPair.parse(pair.certificate + pair.key, pair.certificate + pair.key) == pair


@given(st.data())
def test_a_file_that_is_cut_inside_a_block_is_refused(pair, data):
    cut = pair.certificate[: data.draw(st.integers(0, len(pair.certificate)))]
    if not cut.rstrip().endswith(END):
        with pytest.raises(SettingsError, match=r"api\.tls_cert"):
            KeyPair.parse(cut, pair.key)
    with pytest.raises(SettingsError, match=r"api\.tls_key"):
        KeyPair.parse(pair.certificate, pair.key[: data.draw(st.integers(0, len(pair.key) - 2))])


@given(st.data())
def test_damage_raises_nothing_but_a_settings_error(pair, data):
    both = bytearray(pair.certificate + pair.key)
    both[data.draw(st.integers(0, len(both) - 1))] = data.draw(st.sampled_from(b"AZaz09/-\n\0"))
    try:
        KeyPair.parse(bytes(both), bytes(both)).context()
    except SettingsError as error:
        assert "api.tls_" in str(error)


def test_a_key_that_cannot_be_used_is_named(pair, authority):
    locked = serialization.load_pem_private_key(pair.key, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"passphrase"),
    )
    for key, cause in ((locked, "encrypted"), (authority.issue(["b"]).read_bytes(), "not the key")):
        with pytest.raises(SettingsError, match=cause):
            KeyPair.parse(pair.certificate, key)
    with pytest.raises(SettingsError, match=r"Cannot read api\.tls_cert, /absent/c"):
        key_pair_to_serve(api("tls_cert = 'c'\ntls_key = 'k'"))


@given(st.ip_addresses())
def test_only_loopback_needs_neither_tls_nor_a_proxy(address):
    host = f"host = '{address}'\n"
    assert (api(host).exposure is None) == address.is_loopback
    assert api(f"{host}behind_tls_proxy = true").exposure is None
    assert api(f"{host}tls_cert = 'c'\ntls_key = 'k'").exposure is None


def test_ports_follow_the_scheme_and_half_a_setting_is_refused():
    both = "tls_cert = 'c'\ntls_key = 'k'\n"
    assert api(both).ingress.geturl() == "https://localhost:8470"
    for text in (
        "tls_cert = 'c'",
        "tls_key = 'k'",
        "tls_ca = 'a'",
        f"{both}ingress_url='http://a'",
    ):
        with pytest.raises(SettingsError, match=r"with api\.tls_"):
            api(text)
