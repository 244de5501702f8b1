"""A real standby is promoted under the services."""

import asyncio
import os
import signal
from contextlib import contextmanager

import click
import pytest

from caisson_host.services.database import run_holding_objects
from caisson_lib import database as module
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.home import Home
from caisson_lib.database import open_database, primary
from caisson_lib.observability.metrics import READY
from caisson_lib.service.metrics_server import status_for
from caisson_lib.settings import Settings
from tests.scheduler.cluster import eventually
from tests.support.cluster.database import Database
from tests.system.database.conftest import ADDRESSES
from tests.system.database.services import patiently, running_services

BOTH = f"postgresql://caisson@{ADDRESSES[2]},{ADDRESSES[1]}/postgres?sslmode=disable"
MOVING = "postgresql://caisson@db.test/postgres?sslmode=disable"


@pytest.fixture
def old(network, server):
    """A copy is quicker to make than a new server."""
    with Database(network, ADDRESSES[1], primary=server) as database:
        database.promote()
        yield database


@pytest.fixture
def new(network, old):
    with Database(network, ADDRESSES[2], primary=old) as database:
        yield database


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(module, "_WATCH_SECONDS", 0.1)


async def is_up(database):
    return (await database.metrics())[0].samples[0].value


def probe():
    with READY.track_inprogress():
        return status_for(b"GET /ready HTTP/1.1\r\nhost: pod\r\n\r\n")


@contextmanager
def frozen(server):
    """It answers nothing and closes nothing, like a machine that has lost its power."""
    pids = [server.process.pid, *map(int, server.value("SELECT pid FROM pg_stat_activity").split())]

    def send(number):
        for pid in pids:
            try:
                os.kill(pid, number)
            except ProcessLookupError:
                continue

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


async def test_with_several_hosts_the_services_follow_a_crash(old, new, tmp_path):
    async with running_services(BOTH, tmp_path) as services:
        kept = await services.schedulers[0].create()
        await asyncio.to_thread(new.promote)
        old.crash()
        await patiently(services.hold_their_locks)
        assert await patiently(lambda: services.hear_each_other("acme"))
        assert kept.id in await services.schedulers[1].listed()


async def test_they_leave_a_primary_that_stays_up_read_only(old, new, dns, tmp_path):
    dns["db.test"] = old.address
    async with running_services(MOVING, tmp_path) as services:
        database = services.schedulers[0].runner.database
        assert await is_up(database) and probe() == 204
        await asyncio.to_thread(old.configure, default_transaction_read_only="on")
        await asyncio.to_thread(new.promote)

        # The name has yet to move.
        for use in (services.schedulers[0].create, services.vaults[0].secret):
            with pytest.raises(CaissonError) as outage:
                await use()
            assert outage.value.reason == Reason.UNAVAILABLE
        assert not await is_up(database)
        await eventually(lambda: probe() == 503)

        dns["db.test"] = new.address
        await patiently(services.hold_their_locks)
        assert await patiently(lambda: services.hear_each_other("acme"))
        assert await is_up(database)
        await eventually(lambda: probe() == 204)
        assert old.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == "0"


async def test_a_service_that_only_reads_does_not_stay_behind(old, new, dns, migrations):
    async def notes():
        async with database.connection() as sql:
            return await sql.fetchval("SELECT count(*) FROM notes")

    dns["db.test"] = old.address
    async with open_database(MOVING, "one", migrations) as database:
        await asyncio.to_thread(new.promote)
        new.value("INSERT INTO one.notes VALUES ('new')")
        assert await notes() == 0
        dns["db.test"] = new.address
        await asyncio.to_thread(old.configure, default_transaction_read_only="on")
        assert await patiently(notes) == 1


async def test_a_statement_stops_waiting_for_a_silent_primary(old, new, migrations, monkeypatch):
    monkeypatch.setattr(primary, "PING_SECONDS", 1)

    async def write():
        async with database.connection() as sql:
            return await sql.execute("INSERT INTO notes VALUES ('new')")

    async with open_database(f"{BOTH}&connect_timeout=2", "one", migrations) as database:
        await asyncio.to_thread(new.promote)
        with frozen(old):
            assert await patiently(write)
    assert new.value("SELECT count(*) FROM one.notes") == "1"


async def test_a_hold_on_a_demoted_primary_fails_its_backup(old, tmp_path):
    settings = Settings(home=Home(tmp_path), database_url=old.url)
    assert await run_holding_objects(settings, ["true"]) == 0
    script = f"cd {tmp_path}; touch begun; until [ -e go ]; do sleep 0.05; done"
    hold = asyncio.ensure_future(run_holding_objects(settings, ["sh", "-c", script]))
    try:
        await eventually((tmp_path / "begun").exists)
        old.configure(default_transaction_read_only="on")
    finally:
        (tmp_path / "go").touch()
    with pytest.raises(click.ClickException, match="Take it again"):
        await hold
