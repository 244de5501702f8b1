"""What GetTrust gives, read by the tools that it is for."""

import ssl
import subprocess

from tests.support.gateway import receive


def test_the_answer_is_stable(rig):
    first, second = (rig.netgw.GetTrust() for _ in range(2))
    assert first.SerializeToString(deterministic=True) == second.SerializeToString(
        deterministic=True
    )
    assert first.trust.public_roots_pem.count(b"BEGIN CERTIFICATE") > 100


def test_openssl_finds_the_root_by_its_hash(rig, guest, tmp_path):
    trust = rig.netgw.GetTrust().trust
    (tmp_path / f"{trust.subject_hash}.0").write_bytes(trust.root_pem)
    context = ssl.create_default_context(capath=tmp_path)
    connection = guest("api.test").connect("api.test", 443)
    with context.wrap_socket(connection, server_hostname="api.test") as secure:
        secure.sendall(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
        assert receive(secure, 12) == b"HTTP/1.1 200"


def test_nss_trusts_the_root_to_certify_servers(rig, tmp_path):
    for name, content in rig.netgw.GetTrust().trust.nss_database.items():
        (tmp_path / name).write_bytes(content)
    verify = ["certutil", "-V", "-u", "L", "-n", "Caisson", "-d", f"sql:{tmp_path}"]
    assert "is valid" in subprocess.run(verify, capture_output=True, text=True).stdout
