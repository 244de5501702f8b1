"""Servers at addresses that are not loopback, in a network namespace that each test runs in."""

import asyncio
import socket

import pytest

from caisson_bench.harness.namespaces import new_namespace
from tests.support.cluster.database import Database

ADDRESSES = [f"10.79.0.{number}" for number in (1, 2, 3)]


@pytest.fixture(scope="module")
def network(needs_root, needs_postgres):
    with new_namespace() as namespace:
        namespace.ip(*(f"address add {address} dev lo" for address in ADDRESSES))
        yield namespace


@pytest.fixture(scope="module")
def server(network):
    with Database(network, ADDRESSES[0]) as database:
        database.value("CREATE ROLE app LOGIN PASSWORD 'hunter2'")
        database.value("GRANT CREATE ON DATABASE postgres TO app")
        database.allow("host all app all scram-sha-256")
        database.configure(fsync="off")
        yield database


@pytest.fixture(autouse=True)
def _inside(network, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with network.entered():
        yield


@pytest.fixture
async def dns(monkeypatch):
    """Addresses by name."""
    records = {}

    async def resolve(name, *arguments, **options):
        flags = {"flags": socket.AI_NUMERICHOST}
        return socket.getaddrinfo(records.get(name, name), *arguments, **options | flags)

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", resolve)
    return records


@pytest.fixture
def migrations(tmp_path):
    (tmp_path / "001_notes.sql").write_text("CREATE TABLE notes (text text)")
    return tmp_path


@pytest.fixture
def emptied(server):
    server.value("DROP SCHEMA IF EXISTS one, scheduler, vault CASCADE")
