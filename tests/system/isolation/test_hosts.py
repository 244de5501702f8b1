"""The services' own users, on hosts where root has closed what it can."""

import os
import shutil
import socket
import ssl
import subprocess
import sysconfig
from contextlib import contextmanager
from pathlib import Path

import pytest

from caisson_bench.harness.namespaces import new_namespace
from caisson_host.installation import postgres as private
from caisson_host.trial.certificates import Authority
from caisson_lib.base.home import ISOLATED
from caisson_lib.database import database_url
from tests.support.cluster.database import Database
from tests.support.installation import Installation, wait_for
from tests.support.openssl import certificate
from tests.support.postgres import Postgres
from tests.support.size import only_full
from tests.system.isolation.inside import PROBE, attempt, only_those_of, privileges

pytestmark = pytest.mark.vm

CHECKOUT = Path(__file__).parents[3]


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def closed_copy(source, target):
    shutil.copytree(source, target, ignore_dangling_symlinks=True)
    subprocess.run(["chmod", "-R", "go=", target], check=True)
    return target


def psql(home, url, statement):
    command = [private.programs(home) / "psql", "-qXAtc", statement, url]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def certificate_at(port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2", "http/1.1"])
    with context.wrap_socket(socket.create_connection(("127.0.0.1", port))) as connection:
        return ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True))


def test_closed_code_and_keys_and_low_ports(tmp_path):
    tmp_path.chmod(0o700)
    sources = ("lib", "services/api", "services/scheduler", "services/vault")
    code = [closed_copy(CHECKOUT / name, tmp_path / "code" / name) for name in sources]
    authority, live = Authority(tmp_path, "authority"), tmp_path / "live.pem"
    root_key = tmp_path / "root-keys.json"
    settings = {
        "api": {"port": 443, "grpc_port": 444, "tls_ca": authority.root}
        | dict.fromkeys(("tls_cert", "tls_key"), live),
        "metrics": {"port": 900},
        "vault": {"root_key_file": root_key},
    }
    env = {"PYTHONPATH": ":".join(map(str, (PROBE, *code)))}
    with (
        umask(0o077),
        new_namespace() as namespace,
        namespace.entered(),
        Installation(settings, namespace.path, env, tmp_path, start=False) as own,
    ):
        live.symlink_to(authority.issue(["localhost"]))
        own.up()
        for name in ISOLATED:
            wait_for(
                lambda n=name: privileges(own.pid(n)) == only_those_of(own.home.uid(n)), name, 30
            )
        where = "import caisson_api as it; open(it.__file__).close(); answer = it.__file__"
        assert str(tmp_path) in attempt(own, "api", where)
        bind = "import socket; socket.socket().bind(('127.0.0.1', 445))"
        assert attempt(own, "vmm", bind) == "ok"
        assert attempt(own, "api", bind).startswith("PermissionError")
        for name in ISOLATED:
            outcome = attempt(own, name, f"open({str(live)!r}).close()")
            assert (outcome == "ok") == (name == "api")
        assert own.http.get("/v1/sandboxes").is_success

        renewed = authority.issue(["localhost"])
        (tmp_path / "next").symlink_to(renewed)
        (tmp_path / "next").replace(live)
        for port in (443, 444):
            wait_for(
                lambda port=port: certificate_at(port) in renewed.read_text(), "the renewal", 60
            )

        own.cli("secret", "set", "TOKEN", "--host", "api.test", input="a value of a secret")
        before = root_key.read_bytes()
        assert own.http.post("/v1/root-key/rotate", json={}).is_success
        assert root_key.read_bytes() != before
        assert (root_key.stat().st_uid, root_key.stat().st_mode & 0o777) == (0, 0o600)
        own.cli("root-key", "save", tmp_path / "copy")
        own.kill("vault")
        own.wait_ready("vault")
        own.cli("audit", "--verify")
        assert "failed" not in own.cli("doctor").stdout


@only_full
def test_a_python_that_only_root_can_read(tmp_path):
    standard = Path(sysconfig.get_path("stdlib"))
    closed_copy(standard, tmp_path / "python/lib" / standard.name)
    env = {"PYTHONPATH": str(PROBE), "PYTHONHOME": str(tmp_path / "python")}
    with Installation(env=env, start=False) as own:
        own.up()
        late = "import sqlite3, _sqlite3; answer = sqlite3.__file__, _sqlite3.__file__"
        assert attempt(own, "api", late).count(str(tmp_path)) == 2
        assert own.http.get("/v1/sandboxes").is_success


def test_schemas_that_the_superuser_owns_go_to_the_services():
    """As an earlier release leaves them, or a restored dump."""
    owners = """
        SELECT DISTINCT schema::regnamespace, owner::regrole FROM (
            SELECT relnamespace AS schema, relowner AS owner FROM pg_class
            UNION SELECT pronamespace, proowner FROM pg_proc
            UNION SELECT typnamespace, typowner FROM pg_type
            UNION SELECT oid, nspowner FROM pg_namespace) AS every
        WHERE schema::regnamespace::text IN ('scheduler', 'vault') ORDER BY 1"""
    with Installation(start=False) as own:
        own.up()
        url, roles = database_url(own.settings), "caisson_scheduler, caisson_vault"
        psql(own.home, url, f"REASSIGN OWNED BY {roles} TO caisson; DROP ROLE {roles}")
        assert sorted(psql(own.home, url, owners)) == ["scheduler|caisson", "vault|caisson"]
        own.kill("postgres")
        own.wait_ready()
        expected = ["scheduler|caisson_scheduler", "vault|caisson_vault"]
        assert sorted(psql(own.home, url, owners)) == expected
        wait_for(lambda: own.http.get("/v1/secrets").is_success, "the vault")


@only_full
def test_an_outside_database_that_knows_root_by_its_uid_with_a_login_each(needs_postgres):
    with Postgres() as server:
        scheduler, vault = (server.url.replace("caisson@", f"caisson_{n}@") for n in ISOLATED[1:])
        settings = {"database_url": scheduler, "vault": {"database_url": vault}}
        with Installation(settings, env={"PYTHONPATH": str(PROBE)}, start=False) as own:
            own.up()
            assert own.pid("postgres") is None
            assert own.http.get("/v1/sandboxes").is_success
            logins = "SELECT DISTINCT usename FROM pg_stat_activity WHERE usename ~ '_' ORDER BY 1"
            assert psql(server.home, server.url, logins) == ["caisson_scheduler", "caisson_vault"]
            own.cli("root-key", "save", own.home.path / "copy")


@only_full
def test_an_outside_database_with_closed_tls_files_and_the_manuals_roles(tmp_path, needs_postgres):
    manual = (CHECKOUT / "docs/operating/database.md").read_text()
    roles = manual.partition("```sql\n")[2].partition("```")[0].replace("...", "hunter2")
    with umask(0o077):
        authority = certificate(tmp_path, "ca")
        served = certificate(tmp_path, "server", signer=authority, names="IP:127.0.0.1")
        client = certificate(tmp_path, "client", signer=authority)
        (passwords := tmp_path / ".pgpass").write_text("*:*:*:*:hunter2\n")
    files = f"sslrootcert={tmp_path}/ca.crt&sslcert={client}"
    scheduler, vault = (
        f"postgresql://caisson_{n}@127.0.0.1/postgres?{files}" for n in ISOLATED[1:]
    )
    settings = {"database_url": scheduler, "vault": {"database_url": vault}}
    env = {"PYTHONPATH": str(PROBE), "PGPASSFILE": str(passwords)}
    with new_namespace() as namespace, Database(namespace, "127.0.0.1") as server:
        server.value(roles)
        server.allow("hostssl all all all scram-sha-256 clientcert=verify-ca")
        server.serve_tls(served, ssl_ca_file=tmp_path / "ca.crt")
        with namespace.entered(), Installation(settings, namespace.path, env, start=False) as own:
            own.up()
            assert own.http.get("/v1/secrets").is_success
            for name in ISOLATED:
                outcome = attempt(own, name, f"open({str(client)!r}).close()")
                assert (outcome == "ok") == (name != "api")
