"""GetTrust's files, read by the tools that they are for."""

import ssl
import subprocess

import pytest

from tests.support.gateway import receive


@pytest.fixture
def root(rig, tmp_path):
    for file in rig.netgw.GetTrust().files:
        path = tmp_path / file.path.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.content)
    return tmp_path


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_answer_is_stable_and_its_variables_name_its_files(rig):
    first, second = (rig.netgw.GetTrust() for _ in range(2))
    assert first.SerializeToString(deterministic=True) == second.SerializeToString(
        deterministic=True
    )
    assert set(first.env.values()) <= {file.path for file in first.files}


def test_openssl_finds_the_root_by_its_hash(guest, root):
    context = ssl.create_default_context(capath=root / "etc/ssl/certs")
    connection = guest("api.test").connect("api.test", 443)
    with context.wrap_socket(connection, server_hostname="api.test") as secure:
        secure.sendall(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
        assert receive(secure, 12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("home", ["root", "home/user"])
def test_nss_trusts_the_root_to_certify_servers(root, home):
    database = f"sql:{root / home}/.pki/nssdb"
    assert "is valid" in run("certutil", "-V", "-u", "L", "-n", "Caisson", "-d", database)


def test_java_reads_the_store(rig, root):
    store = root / "etc/ssl/certs/java/cacerts"
    listed = run("keytool", "-list", "-rfc", "-keystore", store, "-storepass", "changeit")
    assert "".join(rig.root.read_text().split()) in "".join(listed.split())
