import asyncio

from caisson_lib.base.errors import Reason
from caisson_proto.api.v1.policy_pb2 import Policy
from tests.support.vault import HOST, VALUE, refused

HEADERS = [
    {"host": HOST, "name": "Authorization", "value": f"Bearer {VALUE}"},
    {"host": HOST, "name": "X-Version", "value": "1"},
]


async def granted(vault, sandbox_id, scope=""):
    set_id = (await vault.CreateHeaderSet(headers=HEADERS, scope=scope)).id
    policy = Policy(open=True, header_set=set_id)
    return await vault.grant(sandbox_id, [], scope=scope, policy=policy)


async def test_a_set_is_sealed_and_serves_only_its_scope(vault, replicas):
    grant = await granted(vault, "box", "acme")
    assert not grant.placeholders and not (await vault.ListSecrets()).secrets
    assert [(h.binding.header, h.value, h.readable) for h in (await vault.held()).values()] == [
        ("Authorization: Bearer {}", VALUE.encode(), False),
        ("X-Version: {}", b"1", True),
    ]
    assert VALUE.encode().hex() not in await replicas.dump()
    for scope in ("", "rival", "acme/lab"):
        with refused(Reason.NOT_FOUND, "no header set"):
            await vault.grant("thief", [], scope=scope, policy=grant.policy)
    with refused(Reason.INVALID_ARGUMENT, "only rules"):
        await vault.SetScope(scope="acme", ceiling=grant.policy)


async def test_only_a_repeat_has_the_same_id(vault):
    ids = [
        (await vault.CreateHeaderSet(headers=HEADERS, idempotency_key=key)).id
        for key in ("a", "a", "b", "", "")
    ]
    assert ids[0] == ids[1] and len(set(ids)) == 4


async def test_a_set_is_erased_once_no_sandbox_has_it(vault, replicas):
    for sandbox_id in ("box", "gone"):
        await granted(vault, sandbox_id)
    await vault.RevokeGrant(sandbox_id="gone")
    await replicas.sql("UPDATE secrets SET updated_at = now() - interval '2 hours'")
    await vault.CreateHeaderSet(headers=HEADERS[:1])
    async with replicas.start("b"):
        while len(await replicas.sql("SELECT FROM envelopes WHERE label LIKE 'secret %'")) > 3:
            await asyncio.sleep(0.05)
    assert len(await replicas.sql("SELECT FROM secrets")) == 3 and len(await vault.held()) == 2
