"""Uses, grants and changes at once, on two replicas."""

import asyncio
import random
from collections import Counter
from itertools import count

import pytest

from caisson_proto.api.v1.audit_pb2 import AUDIT_OUTCOME_ALLOWED
from caisson_vault import main
from caisson_vault.audit import transaction
from caisson_vault.db import audit_pending, usage
from caisson_vault.model.limits import AppliedLimit, Meter, Rate, spend
from caisson_vault.model.usage_limiter import UsageUpdate
from tests.support.vault import request_record

ENDINGS = {
    "secret.rotate": lambda vault: vault.RotateSecret(name="TOKEN", value="a-new-value"),
    "secret.revoke": lambda vault: vault.DeleteSecret(name="TOKEN"),
    "secret.unshare": lambda vault: vault.ShareSecret(name="TOKEN", shared=False),
    "scope.set": lambda vault: vault.SetScope(scope="acme", limits=[{"budget": 0}]),
    "grant.revoke": lambda vault: vault.RevokeGrant(sandbox_id="box"),
    "grant.issue": lambda vault: vault.grant(scope="acme", worker_id="w2"),
}


def is_use(record):
    return record.host and record.secrets and record.outcome == AUDIT_OUTCOME_ALLOWED


@pytest.mark.parametrize("action", ENDINGS)
async def test_a_change_waits_for_a_use_under_way_and_binds_the_next(
    vault, other, replicas, action
):
    await vault.secret(shared=True)
    await vault.grant(scope="acme")
    use = await vault.use_of()
    assert await vault.spend(use) == await other.spend(use) == [None]
    async with replicas.connected() as holder, holder.transaction():
        await holder.execute("SELECT FROM meters FOR UPDATE")
        under_way = asyncio.create_task(vault.spend(use))
        await replicas.until_waiting()
        change = asyncio.create_task(ENDINGS[action](other))
        await replicas.until_waiting(2)
    assert await under_way == [None]
    await change
    assert None not in [*await vault.spend(use), *await other.spend(use)]
    events = [r.action or "use" for r in await vault.records() if r.action or is_use(r)]
    assert events[2:] == ["use", "use", "use", action]


@pytest.mark.parametrize("attempts", [transaction.OPTIMISTIC_ATTEMPTS, 1])
async def test_limits_are_exact_among_creates_and_changes(vault, other, monkeypatch, attempts):
    monkeypatch.setattr(transaction, "OPTIMISTIC_ATTEMPTS", attempts)
    await vault.secret(shared=True)
    await vault.SetScope(scope="budget", limits=[{"budget": 61}])
    await vault.SetScope(scope="rate", limits=[{"rate": "47/day"}])
    await vault.SetScope(scope="each", limits=[{"per_sandbox": True, "budget": 5}])
    chance, numbers, allowed = random.Random(0), count(), Counter()

    async def live(scope):
        for _ in range(3):
            box = f"box{next(numbers)}"
            await chance.choice([vault, other]).grant(box, scope=scope)
            use = await vault.use_of(box)
            for verdicts in await asyncio.gather(*(v.spend(use, use) for v in [vault, other] * 2)):
                allowed[scope] += verdicts.count(None)
            await chance.choice([vault, other]).RevokeGrant(sandbox_id=box)
            await chance.choice([vault, other]).secret("UNUSED")

    await asyncio.gather(*map(live, ["budget", "rate", "each"] * 4))
    assert allowed == {"budget": 61, "rate": 47, "each": 12 * 5}
    assert Counter(r.scope for r in await other.records() if is_use(r)) == allowed
    assert (await vault.GetSecret(name="TOKEN")).secret.uses == allowed.total()
    assert (await vault.VerifyAudit()).intact and (await other.VerifyAudit()).intact


async def test_a_grant_that_is_issued_many_times_at_once_is_issued_once(vault, other):
    await vault.secret()
    grants = await asyncio.gather(*(each.grant() for each in [vault, other] * 8))
    assert len({grant.placeholders["TOKEN"] for grant in grants}) == 1
    await asyncio.gather(*(each.RevokeGrant(sandbox_id="box") for each in [vault, other] * 8))
    actions = [record.action for record in await vault.records(sandbox_id="box")]
    assert actions == ["grant.issue", "grant.revoke"]


async def test_a_follower_gets_every_record_once_and_each_sandboxs_in_order(replicas, monkeypatch):
    monkeypatch.setattr(main, "FLUSH_SECONDS", 0.005)
    async with replicas.start("a") as vault, replicas.start("b") as other:
        await vault.secret()

        async def live(box):
            await vault.grant(box)
            await other.spend(await other.use_of(box))
            await vault.log(request_record(box, path="/later"))
            await other.RevokeGrant(sandbox_id=box)

        async with other.ReadAudit(follow=True, last=0) as pages, asyncio.timeout(60):
            await anext(pages)
            boxes, seen = [f"box{number}" for number in range(40)], []
            lives = asyncio.gather(*map(live, boxes))
            while len(seen) < 4 * len(boxes):
                seen += (await anext(pages)).records
            await lives
        assert [record.sequence for record in seen] == list(range(2, 162))
        for box in boxes:
            steps = [r.action or r.path for r in seen if r.sandbox_id == box]
            assert steps == ["grant.issue", "/", "/later", "grant.revoke"]
        assert seen == await vault.records(after=1)
        assert (await vault.VerifyAudit()).intact


async def test_the_database_counts_as_a_meter_does(vault, replicas):
    chance = random.Random(0)
    async with replicas.connected() as connection:
        for owner in range(12):
            rate = chance.choice([None, Rate(5, 60), Rate(20, 120), Rate(3, 15)])
            bound = AppliedLimit("", rate, chance.choice([None, 30]))
            key, meter, now = (owner, ""), Meter(), 1000.0
            for _ in range(40):
                now += chance.choice([0, 0.25, 1, 7, 40])
                uses, tried = (
                    chance.randint(1, 4),
                    Meter(meter.uses, [*meter.times], [*meter.counts]),
                )
                fits = not any(spend([(bound, tried)], now) for _ in range(uses))
                change = usage.count(UsageUpdate({}, {key: (bound, uses)}, {}), now)
                assert await audit_pending.apply(connection, change) == fits
                meter = tried if fits else meter
                assert (await usage.meters(connection, [key])).get(key, Meter()) == meter
