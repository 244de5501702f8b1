"""Each kind of store takes the root and gives it back, and garbage is refused or left alone."""

import json
import ssl
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.trust import ROOT, removing, variables
from caisson_guest.trust.formats import efi, firefox, jks, pem, pkcs12, section

ROOT_DER = b"\x30\x82Caisson root 1234" + bytes(range(200))
OTHERS = st.lists(st.binary(min_size=1, max_size=300), max_size=5)
EMPTY_PKCS12 = bytes.fromhex("3016020103301106092a864886f70d010701a00404023000")


def bundle(certificates):
    return "".join(map(ssl.DER_cert_to_PEM_cert, certificates)).encode()


@given(OTHERS, st.text("abc #\n"))
def test_a_bundle(others, comment):
    before = bundle(others) + comment.encode() + b"text\n"
    after = pem.with_root(before, ROOT_DER)
    assert pem.certificates(after) == [*others, ROOT_DER]
    assert pem.has_other(after, ROOT_DER) == bool(others)
    assert pem.with_root(after, ROOT_DER) == after
    assert removing.without_root(after, ROOT_DER) == before


def test_a_bundle_without_a_last_newline():
    assert b"-----\n-----BEGIN" in pem.with_root(bundle([b"one"]).rstrip(), ROOT_DER)


def test_p11_kits_label_and_uses_go_with_the_root():
    other = b"# Other\n" + bundle([b"other"]) + b"\n"
    ours = bundle([ROOT_DER + b"uses"]).replace(b" CERTIFICATE", b" TRUSTED CERTIFICATE")
    assert pem.without_root(b"# Caisson root 1234\n" + ours + b"\n" + other, ROOT_DER) == other


@given(st.binary())
def test_a_section_replaces_an_earlier_one(content):
    twice = section.first_in(section.first_in(content, b"old\n"), b"new\n")
    assert twice == section.first_in(content, b"new\n")
    assert section.without(twice) == content


@given(OTHERS)
def test_a_jks(others):
    before = jks.new({b"own%d" % number: each for number, each in enumerate([b"x", *others])})
    after = jks.edited(before, lambda *_: False, {b"caisson": ROOT_DER})
    assert ROOT_DER in after and removing.without_root(after, ROOT_DER) == before
    with pytest.raises(ValueError, match="another password"):
        jks.edited(before, lambda *_: False, {}, "other")


@given(OTHERS)
def test_a_pkcs12(others):
    before = EMPTY_PKCS12
    for each in others:
        before = pkcs12.with_root(before, b"other" + each, b"own")
    after = pkcs12.with_root(before, ROOT_DER, b"caisson")
    assert ROOT_DER in after and removing.without_root(after, ROOT_DER) == before


@given(OTHERS, OTHERS)
def test_uefis_lists(first, last):
    def lists(certificates):
        sizes = ((44 + len(each)).to_bytes(4, "little") for each in certificates)
        return b"".join(
            efi.MAGIC + n + bytes(24) + c for n, c in zip(sizes, certificates, strict=True)
        )

    assert removing.without_root(lists([*first, ROOT_DER, *last]), ROOT_DER) == lists(first + last)


@pytest.mark.parametrize("own", [{"DisableTelemetry": True}, {"Certificates": {"Install": ["a"]}}])
def test_firefoxs_other_policies_stay(own):
    after = firefox.with_root(json.dumps({"policies": own}).encode(), ROOT)
    assert json.loads(after)["policies"]["Certificates"]["Install"][-1] == ROOT
    assert json.loads(removing.without_root(after, ROOT_DER)) == {"policies": own}


@given(st.data())
def test_a_damaged_store_raises_only_value_error(data):
    whole = pkcs12.with_root(EMPTY_PKCS12, b"other", b"own")
    stores = [whole, pkcs12.with_root(whole, ROOT_DER, b"x"), jks.new({b"x": ROOT_DER})]
    stores += [bundle([ROOT_DER]), efi.MAGIC + ROOT_DER, firefox.with_root(b"", ROOT), b"[]"]
    store = data.draw(st.sampled_from(stores))
    at, cut = data.draw(st.integers(0, len(store))), data.draw(st.integers(0, 8))
    damaged = store[:at] + data.draw(st.binary(max_size=4)) + store[at + cut :]
    removing.without_root(damaged, ROOT_DER)
    with suppress(ValueError):
        assert b"new root" in pkcs12.with_root(damaged, b"new root", b"caisson")
    with suppress(ValueError):
        assert b"/new" in firefox.with_root(damaged, "/new")


@pytest.mark.parametrize(
    ("own", "wanted"),
    [
        ("-Xmx1g", f"{variables.WITH_JAVA[variables.JAVA]} -Xmx1g"),
        ("-Djavax.net.ssl.trustStore=/own", "-Djavax.net.ssl.trustStore=/own"),
        ("", ""),
    ],
)
def test_javas_own_options_survive(own, wanted):
    merged = variables.merged(variables.WITH_JAVA, {variables.JAVA: own, "PIP_CERT": "/own"})
    assert (merged[variables.JAVA], merged["PIP_CERT"]) == (wanted, "/own")
    assert variables.merged(variables.WITH_JAVA, merged) == merged
