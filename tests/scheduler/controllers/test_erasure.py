import asyncio

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from tests.scheduler.cluster import eventually, refused

WRITE = [{"volume": "work", "path": "/data"}]


def erase(scheduler, tenant="acme"):
    return scheduler.call("EraseTenant", scope=tenant, confirm=tenant)


async def fill(scheduler, scope):
    """Gives the tenant's key."""
    await scheduler.call("CreateVolume", caller=scope, name="work")
    await scheduler.call("CreateBuild", caller=scope, template="mine")
    box = await scheduler.create(caller=scope, volumes=WRITE, env={"A": "b"})
    await scheduler.snapshot(box, name="kept")
    (fork,) = await scheduler.fork(box)
    await scheduler.do("Suspend", fork)
    return await scheduler.call("GetStoreKey", worker_id="one", build_scope=scope)


async def held(scheduler, scope):
    usage = (await scheduler.call("GetUsage", scope=scope)).usage.held
    templates = (await scheduler.call("ListTemplates", caller=scope)).templates
    return usage.sandboxes, usage.storage_mib, [each.name for each in templates if each.id]


async def test_erasing_takes_all_of_one_tenant_and_nothing_of_another(cluster, scheduler, vault):
    key, kept = await fill(scheduler, "acme/team"), await fill(scheduler, "acme2")
    await scheduler.call("RotateDataKey", scope="acme")
    before = await held(scheduler, "acme2")
    await erase(scheduler)
    assert await held(scheduler, "acme") == (0, 0, [])
    assert await held(scheduler, "acme2") == before and before[2] == ["mine"]
    assert list(vault.keys) == [("acme2", kept.key_id)]
    with refused(Reason.NOT_FOUND, "erased"):
        await scheduler.call("GetStoreKey", worker_id="one", key_id=key.key_id)

    successor = await fill(scheduler, "acme")
    assert successor.key_id != key.key_id and successor.secret != key.secret
    await asyncio.gather(erase(scheduler), erase(scheduler), erase(scheduler, "acme2"))
    await cluster.is_empty()


@pytest.mark.parametrize(
    ("scope", "confirm", "saying"),
    [
        ("acme", "", "confirm it"),
        ("acme", "yes", "confirm it"),
        ("acme/team", "acme/team", "not a tenant"),
        ("/", "", "root scope"),
    ],
)
async def test_only_a_tenant_is_erased_and_only_if_confirmed(scheduler, scope, confirm, saying):
    box = await scheduler.create(caller="acme/team")
    with refused(Reason.INVALID_ARGUMENT, saying):
        await scheduler.call("EraseTenant", scope=scope, confirm=confirm)
    assert await scheduler.state(box) == "running"


@pytest.mark.parametrize("use", ["volume", "snapshot"])
async def test_a_sandbox_outside_that_needs_the_key_holds_an_erasure_off(scheduler, use):
    await fill(scheduler, "acme")
    reads = [WRITE[0] | {"read_only": True}]
    user = await scheduler.create(**{"volumes": reads} if use == "volume" else {"template": "kept"})
    before = await held(scheduler, "acme")
    with refused(Reason.WRONG_STATE, user.id):
        await erase(scheduler)
    assert await held(scheduler, "acme") == before
    await scheduler.do("Delete", await scheduler.create(caller="acme"))
    await scheduler.do("Delete", user)
    await erase(scheduler)


@pytest.mark.parametrize("call", ["DestroyMachine", "EraseTenant"])
async def test_an_erasure_admits_nothing_new_and_is_finished_after_a_crash(
    cluster, scheduler, worker, vault, call
):
    await fill(scheduler, "acme")
    gate = (worker if call == "DestroyMachine" else vault).gate(call)
    erasing = asyncio.create_task(erase(scheduler))
    await gate.reached.wait()
    for method, fields in (
        ("CreateSandbox", {}),
        ("CreateVolume", {"name": "late"}),
        ("CreateBuild", {"template": "late"}),
    ):
        with refused(Reason.WRONG_STATE, "acme is being erased"):
            await scheduler.call(method, caller="acme/team", **fields)
    await scheduler.do("Delete", await scheduler.create(caller="rival"))
    await scheduler.restart()
    with pytest.raises((CaissonError, asyncio.CancelledError)):
        await erasing

    async def has_ended():
        return not await cluster.sql("SELECT FROM erasures UNION ALL SELECT FROM tenant_keys")

    await eventually(has_ended)
    await cluster.is_empty()
    assert (await held(scheduler, "acme"), vault.keys) == ((0, 0, []), {})
