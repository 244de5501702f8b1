import asyncio
from collections import Counter

from caisson_lib.base.errors import Reason
from caisson_proto.api.v1.audit_pb2 import AUDIT_OUTCOME_ALLOWED, AUDIT_OUTCOME_LIMITED
from caisson_proto.vault.v1.gateway_pb2 import REFUSAL_KIND_LIMITED
from tests.support.vault import refused


async def race(replicas, uses):
    """Each use in a call of its own, spread over the replicas."""
    calls = [replicas[n % len(replicas)].spend(use) for n, use in enumerate(uses)]
    return [refusal for (refusal,) in await asyncio.gather(*calls)]


async def test_fifty_at_once_on_two_replicas_get_exactly_a_budget_of_ten(vault, replicas):
    await vault.secret(budget=10)
    await vault.grant()
    async with replicas.spawn("b") as other:
        verdicts = await race([vault, other], [await vault.use_of()] * 50)
    assert verdicts.count(None) == 10
    for refusal in filter(None, verdicts):
        assert refusal.kind == REFUSAL_KIND_LIMITED and refusal.retry_after_seconds >= 1
        assert "budget of 10 for the secret TOKEN" in refusal.message
    outcomes = Counter(r.outcome for r in await vault.records(sandbox_id="box") if r.host)
    assert outcomes == {AUDIT_OUTCOME_ALLOWED: 10, AUDIT_OUTCOME_LIMITED: 40}
    assert (await vault.GetSecret(name="TOKEN")).secret.uses == 10
    assert (await vault.VerifyAudit()).intact


async def test_replicas_that_take_turns_never_trust_an_old_count(vault, other):
    await vault.secret(rate="7/day")
    await vault.grant()
    use = await vault.use_of()
    verdicts = [(await each.spend(use))[0] for each in [vault, vault, other] * 4]
    assert [verdict is None for verdict in verdicts] == [True] * 7 + [False] * 5
    assert 80_000 < verdicts[-1].retry_after_seconds <= 86_400


async def test_a_parent_binds_the_sum_of_its_children(vault, other):
    await vault.secret(shared=True)
    await vault.SetScope(scope="acme", limits=[{"budget": 12}])
    uses = []
    for child in ("a", "b"):
        await vault.SetScope(scope=f"acme/{child}", limits=[{"budget": 10}])
        await vault.grant(child, scope=f"acme/{child}/deep")
        uses += [await vault.use_of(child)] * 25
    await vault.grant("outside", scope="acme2")
    assert (await race([vault, other], uses)).count(None) == 12
    counts = {scope.path: scope.limits[0].uses for scope in (await vault.ListScopes()).scopes}
    assert counts["acme"] == counts["acme/a"] + counts["acme/b"] == 12
    assert max(counts["acme/a"], counts["acme/b"]) <= 10
    assert await vault.spend(await vault.use_of("outside")) == [None]


async def test_limits_can_count_one_secret_or_each_sandbox(vault, replicas):
    for name in ("TOKEN", "DEAR"):
        await vault.secret(name)
    await vault.SetScope(
        limits=[{"secret": "DEAR", "budget": 1}, {"per_sandbox": True, "budget": 3}]
    )
    for box in ("a", "b"):
        await vault.grant(box, ["TOKEN", "DEAR"])
    both, cheap = await vault.use_of("a", ["TOKEN", "DEAR"]), await vault.use_of("a")
    verdicts = await vault.spend(both, both, cheap, cheap, cheap, await vault.use_of("b"))
    assert [verdict is None for verdict in verdicts] == [True, False, True, True, False, True]
    assert "for DEAR in scope /" in verdicts[1].message
    assert "in each sandbox of scope /" in verdicts[4].message
    await vault.RevokeGrant(sandbox_id="a")
    assert {row[0] for row in await replicas.sql("SELECT sandbox_id FROM meters")} == {"", "b"}


async def test_counts_outlive_a_restart_and_a_new_limit_until_they_are_reset(replicas):
    async with replicas.start() as vault:
        await vault.secret(rate="5/day", shared=True)
        await vault.SetScope(scope="acme", limits=[{"budget": 2}])
        await vault.grant(scope="acme")
        use = await vault.use_of()
        assert (await vault.spend(use, use, use)).count(None) == 2
    async with replicas.start() as vault:
        assert (await vault.spend(use)).count(None) == 0
        await vault.SetScope(scope="acme", limits=[{"budget": 3}], clear_limits=True)
        assert (await vault.spend(use, use)).count(None) == 1
        await vault.SetScope(scope="acme", reset_uses=True)
        verdicts = await vault.spend(use, use, use)
        assert verdicts.count(None) == 2 and "rate of 5/day" in verdicts[2].message
        await vault.secret(rate="5/day", reset_uses=True)
        assert await vault.spend(await vault.use_of()) == [None]


async def test_an_admin_cannot_lift_what_binds_their_own_scope(vault):
    await vault.secret(scope="acme", shared=True)
    await vault.SetScope(scope="acme", ceiling={}, limits=[{"budget": 1}])
    tenant = vault.admin_of("acme")
    for lift in ({"clear_limits": True}, {"reset_uses": True}, {"clear_ceiling": True}):
        for scope in ("", "acme", "ACME/", "/"):
            with refused(Reason.PERMISSION_DENIED):
                await tenant.SetScope(scope=scope, **lift)
    with refused(Reason.PERMISSION_DENIED):
        await tenant.DeleteScope(scope="acme")

    await tenant.SetScope(scope="acme/team", limits=[{"budget": 100}])
    await vault.grant(scope="acme/team", policy={})
    use = await vault.use_of()
    assert (await vault.spend(use, use)).count(None) == 1
    await vault.DeleteScope(scope="acme")
    assert await vault.spend(use) == [None]


async def test_a_use_that_cannot_be_recorded_is_neither_allowed_nor_counted(vault, replicas):
    await vault.secret(budget=2)
    await vault.grant()
    use = await vault.use_of()
    assert await vault.spend(use) == [None]
    await replicas.sql("ALTER TABLE audit_pending ADD CONSTRAINT full_disk CHECK (false) NOT VALID")
    with refused(Reason.INTERNAL):
        await vault.spend(use)
    await replicas.sql("ALTER TABLE audit_pending DROP CONSTRAINT full_disk")
    assert (await vault.spend(use, use)).count(None) == 1
    assert (await vault.VerifyAudit()).intact
