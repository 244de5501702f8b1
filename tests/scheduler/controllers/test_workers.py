"""Removing workers. The registry is called directly, as the peer that a certificate would name."""

from types import SimpleNamespace

import pytest

from caisson_lib.base.errors import Reason
from caisson_lib.cluster.identity import Identity, Kind
from caisson_lib.rpc.mtls_server import PEER, Peer
from caisson_lib.settings.cluster import ClusterSettings
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest, LeaveRequest
from caisson_scheduler.controllers.workers import WorkerRegistry
from caisson_scheduler.rpc.fleet import FleetServicer
from tests.scheduler.cluster import refused
from tests.scheduler.stand_ins import Scripted
from tests.support.loopback import loopback_cluster


class Members(Scripted):
    def __init__(self):
        super().__init__()
        self.dismissed = set()

    async def revoke_certificate(self, name):
        return await self.Dismiss(name)

    def _Dismiss(self, name):
        self.dismissed.add(name)
        return 1


class Fleet:
    def __init__(self, cluster, scheduler):
        self.sql, self.members, self.fences = cluster.sql, Members(), []
        self.registry = WorkerRegistry(
            settings=scheduler.runner.settings,
            cluster=ClusterSettings(**loopback_cluster()),
            database=scheduler.runner.database,
            vmm=SimpleNamespace(fence=self._fence),
            vault=self.members,
            worker_cache=scheduler.runner.worker_cache,
        )

    async def _fence(self, address, name, incarnation):
        self.fences.append((name, incarnation))

    async def heartbeat(self, name="one", generation=1, incarnation=5):
        PEER.set(Peer(Identity(Kind.WORKER, name, generation), "127.0.0.1"))
        port = self.registry.cluster.worker_port
        return await self.registry.heartbeat(
            HeartbeatRequest(worker_id=name, incarnation=incarnation, port=port)
        )

    async def leave(self, generation):
        PEER.set(Peer(Identity(Kind.WORKER, "one", generation), "127.0.0.1"))
        servicer = FleetServicer(None, None, None, self.registry, None, None, None, None, None)
        await servicer.Leave(LeaveRequest(worker_id="one"))

    async def silence(self, name, seconds):
        query = "UPDATE workers SET heartbeat_time = now() - $2 * interval '1 s' WHERE id = $1"
        await self.sql(query, name, seconds)

    async def value(self, expression):
        return (await self.sql(f"SELECT {expression} FROM workers WHERE id = 'one'"))[0][0]


@pytest.fixture
async def fleet(cluster, scheduler):
    """Worker `one` has a sandbox. No reconciler is left to meddle."""
    await scheduler.create()
    await scheduler.runner.tasks.__aexit__()
    fleet = Fleet(cluster, scheduler)
    assert (await fleet.heartbeat()).lease_seconds
    return fleet


async def test_a_forced_removal_is_fenced_and_waited_out_before_the_name_is_free(fleet):
    await fleet.heartbeat("two")
    with refused(Reason.WRONG_STATE, "has 1 sandboxes"):
        await fleet.registry.remove("one", force=False)
    assert not fleet.members.dismissed
    await fleet.registry.remove("one", force=True)
    assert fleet.members.dismissed == {"one"}
    with refused(Reason.PERMISSION_DENIED, "was removed"):
        await fleet.heartbeat()

    # A few missed heartbeats are no reason to do without the fence.
    await fleet.silence("two", 10)
    await fleet.registry.expire_workers()
    assert await fleet.value("lost_time") is None
    await fleet.heartbeat("two")
    await fleet.registry.expire_workers()
    assert fleet.fences == [("one", 5)]
    lapse = await fleet.value("lost_time - now()")
    assert lapse.total_seconds() > fleet.registry.settings.worker_timeout_seconds
    with refused(Reason.UNAVAILABLE, "yet to be declared lost"):
        await fleet.heartbeat(generation=2, incarnation=9)


async def test_the_only_worker_is_removed_without_a_fence_and_returns_without_its_vms(fleet):
    await fleet.silence("one", 10**6)
    await fleet.registry.expire_workers()
    assert await fleet.value("lost_time") is None
    await fleet.registry.remove("one", force=True)
    await fleet.registry.expire_workers()
    assert await fleet.value("lost_time") and not fleet.fences

    await fleet.sql("UPDATE workers SET lost_time = now()")
    answer = await fleet.heartbeat(generation=2)
    assert (answer.lease_seconds, answer.next_incarnation) == (0, 6)
    assert (await fleet.heartbeat(generation=2, incarnation=6)).lease_seconds

    with refused(Reason.PERMISSION_DENIED, "was removed"):
        await fleet.leave(generation=1)
    assert await fleet.value("draining") == ""
    await fleet.leave(generation=2)
    assert await fleet.value("draining") == "leave"


async def test_an_empty_worker_that_is_long_lost_is_pruned_even_if_the_vault_was_away(fleet):
    lifetime = fleet.registry.cluster.certificate_seconds
    for name in ("departed", "recent", "unfenced"):
        await fleet.heartbeat(name)
    for name in ("one", "departed", "unfenced"):
        await fleet.silence(name, lifetime + 1)
    await fleet.silence("recent", lifetime - 600)
    await fleet.sql("UPDATE workers SET condemned = true, lost_time = now() WHERE id <> 'unfenced'")

    fleet.members.fail("Dismiss", Reason.UNAVAILABLE)
    with refused(Reason.UNAVAILABLE):
        await fleet.registry.prune_lost()
    await fleet.registry.prune_lost()
    assert fleet.members.dismissed == {"departed"}
    assert [row[0] for row in await fleet.sql("SELECT id FROM workers WHERE removed")] == [
        "departed"
    ]
