import asyncio

import pytest

from caisson_lib.base.errors import Reason
from caisson_proto.api.v1 import audit_pb2
from caisson_vault.audit import reader
from tests.support.policies import policy
from tests.support.vault import HOST, refused, request_record


async def test_every_change_is_one_record_naming_its_key(vault):
    key = (await vault.CreateKey()).key
    await vault.RevokeKey(key_id=key.id)
    await vault.SetScope(scope="acme", ceiling=policy(HOST), limits=[{"rate": "10 per minute"}])
    await vault.secret()
    await vault.RotateSecret(name="TOKEN", value="new-value")
    await vault.grant()
    await vault.grant()
    await vault.RevokeGrant(sandbox_id="box")
    await vault.DeleteSecret(name="TOKEN")
    await vault.DeleteScope(scope="acme")
    await vault.RotateRootKey()
    records = await vault.records()
    assert [record.action for record in records] == [
        *("key.create", "key.revoke", "scope.set", "secret.set", "secret.rotate", "grant.issue"),
        *("grant.revoke", "secret.revoke", "scope.delete", "root_key.rotate"),
    ]
    assert {record.key_id for record in records} == {"key_root"}
    assert records[2].reason == f"all secrets: rate 10/min, budget none; ceiling: allow {HOST}"


async def test_records_hold_no_query_and_are_bounded(vault):
    await vault.log(request_record(path="/a?token=x"), request_record(path="/" + "b" * 100_000))
    short, long = await vault.records()
    assert (short.path, short.worker_id, len(long.path)) == ("/a", "w1", 1024)
    with refused(Reason.LIMIT_EXCEEDED):
        await vault.log(*[request_record()] * 4097)
    for unstorable in ({"sandbox_id": "nul\0"}, {"scope": "s" * 1025}, {"scope": "caf\xe9"}):
        with refused(Reason.INVALID_ARGUMENT, "ASCII"):
            await vault.log(request_record(**unstorable))
    with refused(Reason.INVALID_ARGUMENT, "ASCII"):
        await vault.grant("b" * 1025, [])
    await vault.log()


async def test_reading_is_filtered_paged_and_confined(vault, monkeypatch):
    kinds = [("a", "acme"), ("b", "acme/x"), ("c", "acme2")]
    await vault.log(*[request_record(box, scope=scope) for box, scope in kinds] * 600)
    assert [record.sequence for record in await vault.records()] == list(range(1, 1801))
    tenant = vault.admin_of("acme")
    assert len(await tenant.records()) == 1200
    assert len(await tenant.records(scope="acme/x")) == 600
    assert await tenant.records(sandbox_id="c") == []
    assert [r.sequence for r in await tenant.records(sandbox_id="a", last=2)] == [1795, 1798]
    assert [r.sequence for r in await tenant.records(after=1797)] == [1798, 1799]
    with refused(Reason.PERMISSION_DENIED):
        await tenant.records(scope="/")

    monkeypatch.setattr(reader, "MAX_VERIFIED", 1000)
    first = await tenant.VerifyAudit()
    second = await tenant.VerifyAudit(after=first.next_after)
    assert (first.intact, first.done, second.intact, second.done) == (True, False, True, True)
    assert first.records + second.records == 1200
    with refused(Reason.INVALID_ARGUMENT, "not reached record 1801"):
        await tenant.VerifyAudit(after=1801)


async def test_following_misses_nothing_while_two_replicas_write(vault, other):
    await vault.log(request_record("before"))
    async with vault.ReadAudit(follow=True, last=0) as pages:
        assert (await anext(pages)).cursor == 1
        writes = asyncio.gather(*(each.log(request_record()) for each in [vault, other] * 20))
        seen = []
        while len(seen) < 40:
            seen += [record.sequence for record in (await anext(pages)).records]
        await writes
    assert seen == list(range(2, 42))


CUT = "DELETE FROM audit WHERE sequence > 3"
TAMPERING = {
    "edit": (["UPDATE audit SET body = body || '\\x2002' WHERE sequence = 2"], "2 was changed"),
    "hide": (["UPDATE audit SET sandbox_id = 'x' WHERE sequence = 2"], "2 was moved"),
    "remove": (["DELETE FROM audit WHERE sequence = 3"], "3 is missing"),
    "add": (["INSERT INTO audit SELECT 6, '', '', body, link FROM audit LIMIT 1"], "6 was changed"),
    "cut the tail": ([CUT], "4-5 are missing"),
    "cut the tail and move the head": (
        [
            CUT,
            "UPDATE audit_ends SET (sequence, link) ="
            " (SELECT sequence, link FROM audit WHERE sequence = 3) WHERE name = 'head'",
        ],
        "cut after record 3",
    ),
    "cut the start and move it": (
        [
            "UPDATE audit_ends SET (sequence, link) ="
            " (SELECT sequence, link FROM audit WHERE sequence = 2) WHERE name = 'start'",
            "DELETE FROM audit WHERE sequence <= 2",
        ],
        "start of the log was moved",
    ),
}


@pytest.mark.parametrize("how", TAMPERING)
async def test_tampering_shows_even_to_a_new_replica_and_after_more_is_written(replicas, how):
    queries, problem = TAMPERING[how]
    async with replicas.start("a") as vault:
        await vault.log(*[request_record()] * 5)
        assert (await vault.VerifyAudit()).intact
    for query in queries:
        await replicas.sql(query)
    async with replicas.start("b") as vault:
        assert problem in (await vault.VerifyAudit()).problem
        await vault.log(request_record())
        await vault.secret()
        assert not (await vault.VerifyAudit()).intact


async def test_a_database_put_back_to_an_earlier_state_shows_against_the_checkpoint(replicas):
    async with replicas.start("a") as vault:
        await vault.log(*[request_record()] * 3)
        assert (await vault.VerifyAudit()).intact
        (head,) = await replicas.sql(
            "SELECT name, sequence, link, seal FROM audit_ends WHERE name = 'head'"
        )
        await vault.log(*[request_record()] * 2)
    await replicas.sql(CUT)
    await replicas.sql("UPDATE audit_ends SET sequence=$2, link=$3, seal=$4 WHERE name=$1", *head)
    async with replicas.start("never-saw-it") as vault:
        assert (await vault.VerifyAudit()).intact
    async with replicas.start("a") as vault:
        assert "4-5 are missing" in (await vault.VerifyAudit()).problem
        await vault.log(*[request_record()] * 3)
        broken = await vault.VerifyAudit()
        assert "4-5 are missing" in broken.problem
        assert (await vault.VerifyAudit(after=broken.next_after)).intact


async def test_old_records_expire_and_the_rest_still_verify(replicas):
    async with replicas.start() as vault:
        await vault.log(*[request_record(time={"seconds": 1})] * 3, request_record())
    async with replicas.start(audit_retention_days=30) as vault:
        async with vault.ReadAudit(follow=True, after=4) as pages:
            await anext(pages)
            assert (await anext(pages)).records[0].action == "audit.expire"
        assert [record.sequence for record in await vault.records()] == [4, 5]
        assert (await vault.VerifyAudit()).intact


async def test_policy_tools_follow_the_scopes_ceiling_and_are_confined(vault):
    await vault.SetScope(scope="acme", ceiling=policy("*.example.com"))
    await vault.secret(shared=True)
    refusal = {"kind": audit_pb2.AUDIT_KIND_DNS, "outcome": audit_pb2.AUDIT_OUTCOME_DENIED}
    await vault.log(*(request_record(scope="acme", host=h, **refusal) for h in (HOST, "b.example")))
    suggestion = await vault.SuggestPolicy(sandbox_id="box")
    assert [rule.host for rule in suggestion.policy.allow] == [HOST]
    assert any("ceiling" in note and "b.example" in note for note in suggestion.notes)
    assert not (await vault.admin_of("acme2").SuggestPolicy(sandbox_id="box")).policy.allow

    ask = {"policy": policy("*"), "secrets": ["TOKEN", "REVOKED"]}
    allowed = await vault.admin_of("acme").ExplainPolicy(url=HOST, **ask)
    assert allowed.allowed and [secret.usable for secret in allowed.secrets] == [True, False]
    denied = await vault.admin_of("acme").ExplainPolicy(url="b.example", **ask)
    assert not denied.allowed and "ceiling of scope acme" in denied.reason
    with refused(Reason.PERMISSION_DENIED):
        await vault.admin_of("acme").ExplainPolicy(url=HOST, scope="acme2")


async def test_a_worker_cannot_put_a_change_in_a_users_name(vault):
    await vault.log(request_record())
    for forged in (
        {"kind": audit_pb2.AUDIT_KIND_ADMIN},
        {"key_id": "key_root"},
        {"action": "secret.delete"},
        {"subject": "TOKEN"},
    ):
        with refused(Reason.PERMISSION_DENIED):
            await vault.log(request_record(**forged))
    assert len(await vault.records(sandbox_id="box")) == 1
