"""Records that are committed, and wait to be chained."""

import asyncio
import json
from contextlib import asynccontextmanager
from itertools import count

import pytest

from caisson_lib.base.errors import CaissonError
from caisson_vault import main
from caisson_vault.audit import transaction
from caisson_vault.db import audit_pending
from tests.support.vault import request_record


@pytest.fixture(autouse=True)
def only_readers_chain(monkeypatch):
    monkeypatch.setattr(main, "FLUSH_SECONDS", 3600)


async def log_three(vault):
    for path in ("/1", "/2", "/3"):
        await vault.log(request_record(path=path))


async def test_grants_and_uses_go_on_while_the_head_is_locked(vault, other, replicas):
    await vault.secret(budget=5)
    async with replicas.connected() as holder, holder.transaction():
        await holder.execute("UPDATE audit_ends SET version = version")
        change = asyncio.create_task(vault.CreateKey())
        await replicas.until_waiting()
        async with asyncio.timeout(30):
            for each, box in ((vault, "a"), (other, "b")):
                await each.grant(box)
                assert await each.spend(await each.use_of(box)) == [None]
                await each.RevokeGrant(sandbox_id=box)
        assert not change.done()
    await change
    life = ["grant.issue", "", "grant.revoke"]
    assert [r.action for r in await other.records()] == ["secret.set", *life, *life, "key.create"]


async def test_grants_and_uses_stop_once_nothing_has_been_chained_for_long(
    vault, replicas, monkeypatch
):
    await vault.secret()
    await vault.grant()
    use = await vault.use_of()
    await replicas.sql("ALTER TABLE audit ADD CONSTRAINT stuck CHECK (false) NOT VALID")
    assert await vault.spend(use) == [None]

    monkeypatch.setattr(transaction, "MAX_PENDING_SECONDS", 0)
    with pytest.raises(CaissonError):
        await vault.spend(use)
    with pytest.raises(CaissonError):
        await vault.grant("new")

    await replicas.sql("ALTER TABLE audit DROP CONSTRAINT stuck")
    assert await vault.spend(use) == [None]
    assert [r.action for r in await vault.records()] == ["secret.set", "grant.issue", "", ""]
    assert (await vault.VerifyAudit()).intact


@asynccontextmanager
async def no_commit_durable(replicas):
    """Each waits for a standby that does not exist."""

    async def name_standby(name):
        await replicas.sql(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
        await replicas.sql("SELECT pg_reload_conf()")

    try:
        await name_standby("absent")
        # The setting takes a moment to reach the server's processes.
        async with replicas.connected() as probe:
            for number in count():
                write = asyncio.create_task(probe.execute(f"CREATE TABLE probe{number} ()"))
                while not (write.done() or await replicas.waiting("SyncRep")):
                    await asyncio.sleep(0.01)
                if not write.done():
                    break
            yield
            await name_standby("")
            await write
    finally:
        await name_standby("")


async def test_nothing_is_answered_until_it_is_durable_and_no_meter_stays_locked(
    vault, other, replicas
):
    await vault.secret(budget=2)
    await vault.grant()
    use = await vault.use_of()
    spooled = {"worker_id": "w1", "spool_id": "a" * 32, "records": [request_record(sequence=1)]}
    async with replicas.start("c") as third:
        calls = []
        async with no_commit_durable(replicas):
            for call in (
                vault.RecordEgress(uses=[use], **spooled),
                other.spend(use),
                third.RecordEgress(**spooled),
                vault.grant("new"),
            ):
                calls.append(asyncio.create_task(call))
                await replicas.until_waiting(1 + len(calls), "SyncRep")
            assert not any(call.done() for call in calls)
            assert await replicas.sql("SELECT FROM meters WHERE uses = 2")
        await asyncio.gather(*calls)
    assert len(await vault.records(sandbox_id="box")) == 4


async def test_a_backlog_is_chained_in_order_a_page_at_a_time(vault, other, monkeypatch):
    monkeypatch.setattr(audit_pending, "PAGE_BATCHES", 3)
    for number in range(10):
        await (vault, other)[number % 2].log(request_record(path=f"/{number}"))
    await other.secret()
    assert [r.path for r in await vault.records()] == [*(f"/{n}" for n in range(10)), ""]
    assert (await vault.VerifyAudit()).intact and (await other.VerifyAudit()).intact


# With whether it shows even to a replica that did not write them.
TAMPERING = {
    "edit": ("UPDATE audit_pending SET body = body || '\\x0a00' WHERE number = 2", True),
    "remove": ("DELETE FROM audit_pending WHERE number = 2", True),
    "reorder": ("UPDATE audit_pending SET position = DEFAULT WHERE number = 2", True),
    "renumber": ("UPDATE audit_pending SET number = 4 - number", True),
    "repeat": (
        "INSERT INTO audit_pending (writer, number, body, seal)"
        " SELECT writer, number, body, seal FROM audit_pending WHERE number = 3",
        True,
    ),
    "cut the tail": ("DELETE FROM audit_pending WHERE number = 3", False),
    "remove a whole writer": ("DELETE FROM audit_pending", False),
    "remove them and claim that they were chained": (
        "WITH removed AS (DELETE FROM audit_pending RETURNING *) INSERT INTO audit_writers"
        " SELECT writer, number, sequence, link, audit_ends.seal FROM removed, audit_ends"
        " WHERE number = 3 AND name = 'head'",
        False,
    ),
    "leave them": ("SELECT", False),
}


@pytest.mark.parametrize("how", TAMPERING)
async def test_tampering_shows_for_good(vault, other, replicas, how):
    query, shows_to_others = TAMPERING[how]
    await log_three(vault)
    await replicas.sql(query)
    assert (await other.VerifyAudit()).intact == (not shows_to_others)
    untouched = how == "leave them"
    assert (await vault.VerifyAudit()).intact == untouched
    await log_three(vault)
    assert (await other.VerifyAudit()).intact == untouched
    records = await vault.records()
    assert [r.path for r in records[-3:]] == ["/1", "/2", "/3"]
    assert any(r.action == "audit.altered" for r in records) == (not untouched)


async def test_a_cut_shows_to_the_writer_of_records_that_another_chained(vault, other, replicas):
    await replicas.sql("CREATE TABLE saved AS TABLE audit_ends")
    await log_three(vault)
    assert len(await other.records()) == 3
    for query in ("TRUNCATE audit, audit_ends", "INSERT INTO audit_ends TABLE saved"):
        await replicas.sql(query)
    assert "1-3 are missing" in (await vault.VerifyAudit()).problem


@pytest.mark.parametrize("removed", [False, True])
async def test_what_a_killed_vault_left_pending_is_chained_or_missed(replicas, removed):
    async with (
        replicas.spawn("a") as vault,
        replicas.connected() as holder,
        holder.transaction(),
        asyncio.timeout(30),
    ):
        await holder.execute("UPDATE audit_ends SET version = version")
        await log_three(vault)
        saved = vault.home.state("vault") / "audit-anchor.json"
        while not (saved.exists() and 3 in json.loads(saved.read_text())["pending"].values()):
            await asyncio.sleep(0.05)
        vault.process.kill()
        vault.process.wait()
        await holder.execute("DELETE FROM audit_pending WHERE $1", removed)
    async with replicas.start("a") as vault:
        assert (await vault.VerifyAudit()).intact == (not removed)
        assert len(await vault.records(sandbox_id="box")) == (0 if removed else 3)
