import asyncio
from collections import Counter

import pytest

from caisson_lib.base.errors import Reason
from caisson_proto.api.v1 import audit_pb2
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN
from caisson_vault import main
from caisson_vault.audit import reader
from caisson_vault.audit.compaction import AuditCompactor
from tests.support.vault import HOST, refused, request_record

DENIED = audit_pb2.AUDIT_OUTCOME_DENIED


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(main, "COMPACT_SECONDS", 0.02)


def in_detail(records, sandbox_id):
    return [
        r for r in records if r.sandbox_id == sandbox_id and r.kind != audit_pb2.AUDIT_KIND_DROPPED
    ]


async def flooded(vault):
    """Leaves gaps between the records of a quiet sandbox."""
    await vault.log(*[request_record("quiet"), *[request_record("loud")] * 60] * 5)
    return await vault.trimmed(lambda records: len(in_detail(records, "loud")) <= 95)


async def test_a_flood_removes_only_its_own_records_and_every_use_stays_counted(replicas):
    async with (
        replicas.start("a", max_audit_records=100) as vault,
        replicas.start("b", max_audit_records=100) as other,
    ):
        await vault.secret(scope="acme")
        for box in ("quiet", "loud"):
            await vault.grant(box, scope="acme")
        await vault.spend(await vault.use_of("quiet"))
        await vault.log(
            request_record("quiet", scope="acme"),
            request_record("loud", scope="acme", outcome=DENIED, host="evil.example"),
            *[request_record("stranger", scope="acme2")] * 100,
        )
        before, use = await vault.records(), await vault.use_of("loud")
        for _ in range(4):
            flood = [request_record("loud", scope="acme", host=f"{n}.example") for n in range(600)]
            await asyncio.gather(vault.spend(*[use] * 600), other.log(*flood))
        records = await vault.trimmed(lambda records: len(records) <= len(before) + 300)

        assert records[: len(before)] == before
        counted = Counter()
        for record in records[len(before) :]:
            counted[record.sandbox_id, *record.secrets] += record.count or 1
        assert counted == {("loud", "TOKEN"): 2400, ("loud",): 2400}
        assert {r.host for r in records if r.secrets and r.count} == {HOST}
        assert (await vault.VerifyAudit()).intact and (await other.VerifyAudit()).intact
        assert len(await replicas.sql("SELECT FROM audit_gaps")) < 20


async def test_a_flood_before_the_first_pass_is_trimmed(replicas, monkeypatch):
    logged, compact = asyncio.Event(), AuditCompactor.compact

    async def late(self):
        await logged.wait()
        await compact(self)

    monkeypatch.setattr(AuditCompactor, "compact", late)
    async with replicas.start(max_audit_records=100) as vault:
        await vault.log(*[request_record()] * 300)
        logged.set()
        await vault.trimmed(lambda records: len(in_detail(records, "box")) <= 100)


async def test_without_the_bound_a_flood_stays(replicas):
    async with replicas.start(max_audit_records=0) as vault:
        await vault.log(*[request_record()] * 300)
        await asyncio.sleep(0.2)
        assert len(await vault.records()) == 300


async def test_checks_checkpoints_and_expiry_pass_through_gaps(replicas, monkeypatch):
    async with replicas.start("behind", max_audit_records=0) as behind:
        await behind.log(request_record("loud", time={"seconds": 1}))
        async with replicas.start("a", max_audit_records=100) as vault:
            await flooded(vault)
        assert (await behind.VerifyAudit()).intact
        await behind.secret()
        monkeypatch.setattr(reader, "MAX_VERIFIED", 1)
        for after in (0, 1, 2, 30, 62, 63):
            assert (await behind.VerifyAudit(after=after)).intact
    async with replicas.start("a", audit_retention_days=1e-9) as vault:
        await vault.trimmed(lambda records: [r.action for r in records] == ["audit.expire"])
        assert (await vault.VerifyAudit()).intact
    assert not await replicas.sql("SELECT FROM audit_gaps")


TAMPERING = {
    "remove a gap": ["DELETE FROM audit_gaps WHERE after = 1"],
    "remove a record between gaps": ["DELETE FROM audit WHERE sequence = 62"],
    "stretch a gap over a record": [
        "UPDATE audit_gaps SET (last, last_link) ="
        " (SELECT sequence, link FROM audit WHERE sequence = 62) WHERE after = 1",
        "DELETE FROM audit WHERE sequence = 62",
    ],
    "add a record in a gap": ["INSERT INTO audit SELECT 30, '', '', body, link FROM audit LIMIT 1"],
    "edit a record that is about to go": [
        "UPDATE audit SET body = body || '\\x2002' WHERE sequence = 300"
    ],
}


async def test_tampering_around_gaps_shows_even_after_more_is_trimmed(replicas):
    async with replicas.start("first", max_audit_records=100) as vault:
        await flooded(vault)
        assert (await vault.VerifyAudit()).intact
    tables = ("audit", "audit_gaps", "audit_ends")
    for table in tables:
        await replicas.sql(f"CREATE TABLE saved_{table} AS TABLE {table}")
    for number, (how, queries) in enumerate({**TAMPERING, "leave it": []}.items()):
        for table in tables:
            await replicas.sql(f"DELETE FROM {table}")
            await replicas.sql(f"INSERT INTO {table} TABLE saved_{table}")
        for query in queries:
            await replicas.sql(query)
        async with replicas.start(str(number), max_audit_records=100) as vault:
            assert (await vault.VerifyAudit()).intact == (not queries), how
            await flooded(vault)
            assert (await vault.VerifyAudit()).intact == (not queries), how


async def test_a_change_filed_as_traffic_is_not_removed_with_it(replicas):
    async with replicas.start(max_audit_records=100) as vault:
        await vault.secret()
        await replicas.sql("UPDATE audit SET category = 1")
        await vault.log(*(request_record(str(n)) for n in range(200)))
        records = await vault.trimmed(lambda records: len(records) < 100)
        assert records[0].action == "secret.set"


async def test_a_spools_records_are_taken_once_by_any_replica(vault, other):
    def send(replica, *numbers, spool_id="a" * 32, worker_id="w1"):
        records = [request_record(sequence=number, path=f"/{number}") for number in numbers]
        return replica.RecordEgress(worker_id=worker_id, spool_id=spool_id, records=records)

    await send(vault, 1, 2)
    await send(vault, 1, 2)
    await send(other, 2, 3)
    await send(vault, 3, 5)
    await asyncio.gather(*(send(each, 5, 6) for each in [vault, other] * 4))
    await send(vault, 1, spool_id="b" * 32)
    await send(vault, 2, worker_id="w2")
    assert [record.path[1:] for record in await vault.records()] == list("1235612")
    with refused(Reason.INVALID_ARGUMENT):
        await send(vault, 8, 7)


async def test_a_tenants_keys_secrets_and_scopes_are_bounded_with_those_below_it(replicas):
    async with replicas.start(max_keys=3, max_secrets=2, max_scopes=2) as vault:
        issuer = (await vault.CreateKey(scope="acme", role=ROLE_ADMIN)).key
        issued = (await vault.admin_of("acme", issuer.id).CreateKey(scope="acme/a")).key
        spare = (await vault.CreateKey(scope="acme/b")).key
        await vault.RevokeKey(key_id=issuer.id, keep_issued=True)
        for scope in ("acme", "acme/a"):
            await vault.secret(scope=scope)
            await vault.CreateScope(scope=scope)
        for make in (vault.CreateKey, vault.secret, vault.CreateScope):
            with refused(Reason.LIMIT_EXCEEDED, "Scope acme can have . .*vault.max_"):
                await make(scope="acme/c")
            await make(scope="acme-labs")
        await vault.secret(scope="acme", value="a-new-value")
        await vault.CreateScope(scope="acme")

        await vault.RevokeKey(key_id=spare.id)
        new = (await vault.CreateKey(scope="acme")).key
        keys = (await vault.ListKeys(scope="acme")).keys
        assert [key.id for key in keys] == [new.id, issued.id, issuer.id]

        headers = [{"host": HOST, "name": f"x-{n}", "value": "a-value"} for n in range(11)]
        await vault.CreateHeaderSet(scope="acme", headers=headers)
        with refused(Reason.LIMIT_EXCEEDED, "20 stored headers"):
            await vault.CreateHeaderSet(scope="acme", headers=headers)


async def test_what_needs_no_admin_removes_no_change_and_no_use(replicas):
    async with replicas.start(max_audit_records=10) as vault:
        await vault.secret(scope="acme")
        await vault.grant(scope="acme")
        await vault.spend(await vault.use_of())
        change, _, use = await vault.records()
        for number in range(12):
            await vault.CreateScope(scope=f"acme/{number}")
        await vault.log(*[request_record(scope="acme", secrets=["TOKEN"])] * 50)

        def settled(records):
            created = sum(record.action == "scope.create" for record in records)
            return created <= 10 and len(in_detail(records, "box")) <= 12

        records = await vault.trimmed(settled)
        assert change in records
        assert [r for r in records if r.secrets and r.action != "grant.issue"] == [use]


async def test_rows_relabelled_to_fill_a_group_make_the_vault_remove_nothing(replicas):
    async with replicas.start(max_audit_records=20) as vault:
        await vault.log(request_record("target", scope="acme"))
        await vault.log(*(request_record(scope=f"other{n}") for n in range(40)))
        assert (await vault.VerifyAudit()).intact
        await replicas.sql("UPDATE audit SET (scope, sandbox_id) = ('acme', 'target')")
        await vault.log(*[request_record("target", scope="acme")] * 20)
        records = await vault.trimmed(lambda records: records[-1].action == "audit.trim")
        # What its own 21 records call for, and no more.
        assert (records[-1].count, len(in_detail(records, "target"))) == (3, 18)
        assert not (await vault.VerifyAudit()).intact


async def test_summaries_that_cannot_shrink_are_left_alone(replicas):
    async with replicas.start(max_audit_records=4) as vault:
        names = [f"S{number}" for number in range(12)]
        for name in names:
            await vault.secret(name, scope="acme")
        await vault.grant(secrets=names, scope="acme")
        await vault.spend(*[await vault.use_of(names=[name]) for name in names])
        await vault.trimmed(lambda records: sum(bool(r.count and r.secrets) for r in records) == 8)
        await asyncio.sleep(0.3)
        settled = await vault.records()
        await asyncio.sleep(0.3)
        assert await vault.records() == settled
