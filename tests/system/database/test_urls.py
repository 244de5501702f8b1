"""The URLs that providers hand out, and wrong ones, against a PostgreSQL with TLS."""

import asyncio
import os
import shutil
import subprocess
import traceback

import pytest

from caisson_host.doctor.database import database_finding
from caisson_lib.base.errors import CaissonError
from caisson_lib.database import open_database, tls
from tests.scheduler.cluster import eventually
from tests.support.openssl import certificate
from tests.system.database.conftest import ADDRESSES

IP = ADDRESSES[0]
RDS = "db.abc123.us-east-1.rds.test"
NEON = "ep-calm-sea-123.us-east-2.aws.neon.tech"
NEON_POOLER = NEON.replace("123", "123-pooler")
LOGIN = "postgresql://app:hunter2@"


@pytest.fixture(scope="module")
def files(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    authority, stranger = (certificate(folder, name) for name in ("ca", "stranger"))
    own = certificate(folder, "server", signer=authority, names=f"DNS:{RDS},DNS:{NEON}")
    certificate(folder, "holder", signer=authority)
    certificate(folder, "forged", signer=stranger)
    (folder / "index").touch()
    (folder / "ca.cnf").write_text("[ca]\ndefault_ca=a\n[a]\ndatabase=index\ndefault_md=sha256\n")
    ca = ("openssl", "ca", "-config", "ca.cnf", "-cert", "ca.crt", "-keyfile", "ca.key")
    for step in ("-gencrl -out empty.crl", "-revoke server.crt", "-gencrl -out revoked.crl"):
        argv = [*ca, "-crldays", "2", *step.split()]
        subprocess.run(argv, cwd=folder, capture_output=True, check=True)
    server.value("CREATE ROLE holder LOGIN PASSWORD 'hunter2' IN ROLE app")
    server.allow(
        "hostssl all holder all scram-sha-256 clientcert=verify-ca",
        "hostssl all app all scram-sha-256",
    )
    server.serve_tls(own, ssl_ca_file=folder / "ca.crt")
    return folder


@pytest.fixture(autouse=True)
def _setting(files, emptied, dns, monkeypatch):
    dns |= dict.fromkeys((RDS, NEON, "other.test"), IP)
    monkeypatch.chdir(files)
    tls._context.cache_clear()


@pytest.fixture
def public(files, monkeypatch):
    """The server's authority is one of the system's."""
    monkeypatch.setenv("SSL_CERT_FILE", str(files / "ca.crt"))


async def ask(url, migrations, query="SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"):
    async with (
        asyncio.timeout(60),
        open_database(url, "one", migrations) as database,
        database.connection() as sql,
    ):
        return await sql.fetchval(query)


async def refusal(url, migrations):
    with pytest.raises(SystemExit) as caught:
        await ask(url, migrations)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value, limit=0))
    return str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        f"{LOGIN}{RDS}:5432/postgres?sslmode=verify-full&sslrootcert=ca.crt",
        f"{LOGIN}{RDS}/postgres?sslrootcert=ca.crt&connect_timeout=10&sslcrl=empty.crl",
        f"{LOGIN}{IP}/postgres?sslmode=require&sslrootcert=ca.crt",
        f"postgresql://holder:hunter2@/postgres?hostaddr={IP}&sslmode=verify-ca"
        "&sslrootcert=ca.crt&sslcert=holder.crt&sslkey=holder.key",
        f" {LOGIN}{RDS.upper()}/postgres?sslMode=Verify-Full&sslrootcert=ca.crt\r\n",
    ],
    ids=["rds", "default-mode", "require", "cloud-sql", "as-typed"],
)
async def test_a_private_authority_is_trusted_only_when_named(url, migrations):
    assert await ask(url, migrations) is True
    assert "sslrootcert=FILE" in await refusal(url.replace("ca.crt", "stranger.crt"), migrations)


@pytest.mark.parametrize(
    "rest",
    [
        f"{NEON}/postgres?sslmode=require&channel_binding=require",
        f"{NEON_POOLER}/postgres?sslmode=require&channel_binding=require",
        f"{NEON}/postgres?sslmode=require",
        f"{NEON}/postgres?sslmode=verify-full&sslrootcert=system",
        f"{NEON}/postgres?sslmode=verify-full",
        f"{NEON}/postgres",
    ],
)
async def test_a_public_authority_needs_no_file(rest, migrations, public, dns, monkeypatch):
    assert await ask(LOGIN + rest, migrations) is True
    dns["thief.test"] = IP
    elsewhere = f"{LOGIN}thief.test/{rest.partition('/')[2]}"
    assert "not valid for 'thief.test'" in await refusal(elsewhere, migrations)
    monkeypatch.setenv("SSL_CERT_FILE", "stranger.crt")
    tls._context.cache_clear()
    assert "sslrootcert=FILE" in await refusal(LOGIN + rest, migrations)


@pytest.mark.parametrize("mode", ["no-verify", "prefer", "allow"])
async def test_any_certificate_will_do_only_when_asked_for_and_is_logged(mode, migrations, caplog):
    assert await ask(f"{LOGIN}other.test/postgres?sslmode={mode}", migrations) is True
    assert any("nothing proves" in getattr(each, "note", "") for each in caplog.records)


async def test_libpqs_variables_and_files_count(migrations, monkeypatch, tmp_path):
    url = f"postgresql://app@{RDS}/postgres"
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    (tmp_path / ".postgresql").mkdir()
    shutil.copy("ca.crt", tmp_path / ".postgresql/root.crt")
    assert await ask(url, migrations) is True
    monkeypatch.setenv("PGSSLROOTCERT", "stranger.crt")
    assert "sslrootcert=FILE" in await refusal(url, migrations)


async def test_options_and_settings_reach_the_server_but_the_schema_stays(migrations):
    url = f"{LOGIN}{RDS}/postgres?sslrootcert=ca.crt&application_name=mine"
    url += "&options=-c%20lock_timeout%3D7s%20-c%20search_path%3Dpublic"
    names = ("application_name", "lock_timeout", "search_path", "tcp_keepalives_idle")
    query = f"SELECT ARRAY[{', '.join(f'current_setting({name!r})' for name in names)}]"
    assert await ask(url, migrations, query) == ["mine", "7s", "one", "5"]


GOOD = f"{LOGIN}{RDS}/postgres?sslrootcert=ca.crt"
HOLDER = GOOD.replace("app:", "holder:")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (GOOD.replace("hunter2", "hunter2x"), "password authentication failed"),
        (GOOD.replace(":hunter2", ""), "Check the user, the password"),
        (GOOD.replace("/postgres?", "/absent?"), "Create the database"),
        (GOOD.replace(RDS, IP), "IP address mismatch"),
        (GOOD.replace(RDS, "a..b"), "Correct database_url"),
        (GOOD.replace("ca.crt", "absent.crt"), "absent.crt, the database's sslrootcert: No such"),
        (GOOD.replace("ca.crt", "ca.cnf"), "PEM"),
        (f"{GOOD}&sslcrl=revoked.crl", "certificate revoked"),
        (f"{GOOD}&sslmod=verify-full", 'unrecognized configuration parameter "sslmod"'),
        (f"{GOOD}&sslmode=disable", "no pg_hba.conf entry"),
        (f"{LOGIN}{IP}/postgres?sslmode=verify-ca", "needs the database's own authority"),
        (HOLDER, "requires a valid client certificate"),
        (f"{HOLDER}&sslcert=holder.crt&sslkey=forged.key", "must match its certificate"),
        (f"{HOLDER}&sslcert=forged.pem&ssl_max_protocol_version=TLSv1.2", "Check sslcert"),
    ],
    ids=lambda value: "url" if "://" in value else value,
)
async def test_a_mistake_ends_the_start_with_its_cause(url, cause, migrations, dns):
    assert cause in await refusal(url, migrations)


async def test_a_server_without_tls_gets_no_password_unless_the_url_allows(server, migrations):
    url = f"postgresql://caisson:hunter2@{IP}/postgres"
    server.configure(ssl="off")
    try:
        assert "offers no TLS" in await refusal(url, migrations)
        assert await ask(f"{url}?sslmode=disable", migrations) is False
    finally:
        server.configure(ssl="on")


async def test_a_replaced_authority_is_read_without_a_restart(migrations, tmp_path, caplog):
    root = shutil.copy("ca.crt", tmp_path / "root.crt")
    async with open_database(GOOD.replace("ca.crt", str(root)), "one", migrations) as database:
        os.replace(shutil.copy("stranger.crt", tmp_path / "new.crt"), root)
        with pytest.raises(CaissonError) as outage:
            async with database.session():
                pass
        assert RDS not in outage.value.message
        assert any("sslrootcert=FILE" in getattr(each, "error", "") for each in caplog.records)
        os.replace(shutil.copy("ca.crt", tmp_path / "new.crt"), root)
        async with database.session() as sql:
            assert await sql.fetchval("SELECT true")


async def test_a_name_that_does_not_resolve_yet_is_waited_for(migrations, dns, caplog):
    del dns[RDS]
    asked = asyncio.ensure_future(ask(GOOD, migrations))
    await eventually(lambda: caplog.records)
    assert f"{RDS}:5432 cannot be reached: Name or service" in caplog.records[0].error
    dns[RDS] = IP
    assert await asked is True


async def test_doctor_gives_the_cause():
    url = f"{LOGIN}{IP}/postgres?sslmode=verify-ca&sslrootcert=ca.crt"
    assert (await asyncio.to_thread(database_finding, url)).status == "ok"
    wrong = await asyncio.to_thread(database_finding, url.replace("hunter2", "hunter2x"))
    assert wrong.status == "failed" and "password authentication failed" in wrong.fix
    forged = await asyncio.to_thread(database_finding, f"{url}&sslcert=forged.pem")
    assert forged.status == "failed" and "sslcert" in forged.fix
