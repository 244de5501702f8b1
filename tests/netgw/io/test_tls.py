"""The gateway's two ends of TLS, talking to each other."""

import random
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding
from hypothesis import given, settings
from hypothesis import strategies as st
from OpenSSL import SSL

from caisson_lib.policy.hosts import parse_host
from caisson_netgw.io import tls

SERVER_AUTH = x509.ExtendedKeyUsageOID.SERVER_AUTH
ROOM = len(tls.SCRATCH)
NOISE = random.Random(0).randbytes(3 * ROOM)


def certified(names, *, common_name="leaf", issuer=None, key=None, days=1, usage=SERVER_AUTH):
    """A key and its certificate. With no issuer, it is a root."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
    signer, signed_by = (issuer[0], issuer[1].subject) if issuer else (key, subject)
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        signed_by, subject, key.public_key(), 1, now - timedelta(9), now + timedelta(days)
    ).add_extension(x509.BasicConstraints(not issuer, None), critical=True)
    if names:
        general = [x509.DNSName(n) if isinstance(n, str) else x509.IPAddress(n) for n in names]
        builder = builder.add_extension(x509.SubjectAlternativeName(general), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
    return key, builder.sign(signer, SHA256())


ROOT, STRANGER = (certified([], common_name="root") for _ in range(2))


@pytest.fixture(scope="module", params=[SSL.TLS1_2_VERSION, SSL.TLS1_3_VERSION])
def dialling(request, tmp_path_factory):
    roots = tmp_path_factory.mktemp("tls") / "root.pem"
    roots.write_bytes(ROOT[1].public_bytes(Encoding.PEM))
    context = tls.host_context(roots)
    context.set_max_proto_version(request.param)
    return context


def handshake(dialling, name, key, certificate):
    serving = SSL.Context(SSL.TLS_SERVER_METHOD)
    if isinstance(key, rsa.RSAPrivateKey):
        serving.set_cipher_list(b"DEFAULT:@SECLEVEL=0")
        serving.use_privatekey(key)
        serving.use_certificate(certificate)
    else:
        serving = tls.guest_context(key, [certificate])
    client = tls.Tls.with_host(dialling, parse_host(name), http2=True)
    server = tls.Tls.with_guest(serving)
    for sender, receiver in [(client, server), (server, client)] * 3:
        sender.handshake()
        receiver.receive(sender.encrypt(b""))
    assert client.handshake()
    return client, server


@pytest.fixture(scope="module")
def connect(dialling):
    return partial(handshake, dialling, "a.test", *certified(["a.test"], issuer=ROOT))


@pytest.mark.parametrize(
    ("name", "names", "options", "problem"),
    [
        ("a.b.test", ["other.test", "*.b.test"], {}, None),
        ("192.0.2.1", [ip_address("192.0.2.1")], {}, None),
        ("[2001:db8::1]", [ip_address("2001:db8::1")], {}, None),
        ("a.test", ["a.test"], {"key": rsa.generate_private_key(65537, 2048)}, None),
        ("a.test", ["b.test"], {}, "hostname mismatch"),
        ("a.test", ["sub.a.test"], {}, "hostname mismatch"),
        ("a.a.b.test", ["*.b.test"], {}, "hostname mismatch"),
        ("api.b.test", ["a*.b.test"], {}, "hostname mismatch"),
        ("a.test", [], {"common_name": "a.test"}, "hostname mismatch"),
        ("192.0.2.1", ["192.0.2.1", ip_address("192.0.2.2")], {}, "IP address mismatch"),
        ("a.test", ["a.test"], {"days": -1}, "expired"),
        ("a.test", ["a.test"], {"issuer": STRANGER}, "signature failure"),
        ("a.test", ["a.test"], {"issuer": None}, "self-signed"),
        ("a.test", ["a.test"], {"usage": x509.ExtendedKeyUsageOID.CLIENT_AUTH}, "purpose"),
        ("a.test", ["a.test"], {"key": rsa.generate_private_key(65537, 1024)}, "too weak"),
    ],
)
def test_a_hosts_certificate_is_verified(dialling, name, names, options, problem):
    shown = certified(names, **{"issuer": ROOT} | options)
    with pytest.raises(tls.Untrusted, match=problem) if problem else nullcontext():
        handshake(dialling, name, *shown)


def test_a_file_that_holds_no_root_is_refused(tmp_path):
    (tmp_path / "text").write_text("text")
    for name in ("text", "missing"):
        with pytest.raises(tls.TlsError):
            tls.host_context(tmp_path / name)


def test_what_came_before_a_close_or_a_forged_record_is_kept(connect):
    pieces, (client, server) = [], connect()
    client.receive(server.encrypt(b"last words"))
    server.send_close_notify()
    client.receive(server.encrypt(b""))
    assert client.decrypt(pieces) and pieces == [b"last words"]
    client, server = connect()
    client.receive(server.encrypt(b"sound"))
    client.receive(bytes(server.encrypt(b"forged"))[:-8] + bytes(8))
    with pytest.raises(tls.TlsError):
        client.decrypt(pieces)
    assert pieces[1:] == [b"sound"]
    assert passed(b"others go on", *connect()) == b"others go on"


def passed(data, client, server):
    records = []
    client.receive(server.encrypt(data))
    assert not client.decrypt(records)
    return b"".join(records)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 99) | st.integers(0, len(NOISE)))))
def test_connections_that_share_a_buffer_each_get_their_own_bytes(connect, writes):
    pairs = connect(), connect()
    for second, size in writes:
        data = NOISE[second:size]
        assert passed(data, *pairs[second]) == data


def test_records_that_just_fill_the_buffer_all_go_out(connect):
    client, server = connect()
    client.receive(sealed := server.encrypt(NOISE[: ROOM - 4096]))
    client.decrypt([])
    filling = ROOM - 4096 + ROOM - len(sealed)
    for size in (filling - 1, filling, filling + 1, 2 * filling):
        assert passed(NOISE[:size], client, server) == NOISE[:size]
        assert not server.encrypt(b"")


def test_roots_in_the_systems_folders_are_read_before_any_handshake(tmp_path, monkeypatch):
    (root := tmp_path / "0123abcd.0").write_bytes(ROOT[1].public_bytes(Encoding.PEM))
    without = tls.host_context(None)
    monkeypatch.setenv("SSL_CERT_DIR", f"/nonexistent:{tmp_path}")
    context = tls.host_context(None)
    root.unlink()
    leaf = certified(["api.test"], issuer=ROOT)
    handshake(context, "api.test", *leaf)
    with pytest.raises(tls.Untrusted):
        handshake(without, "api.test", *leaf)
