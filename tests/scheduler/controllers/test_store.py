"""Verify, upgrade and usage: a real scheduler, and a worker with a real store and real keys."""

import asyncio
from types import SimpleNamespace

import asyncpg
import pytest

from caisson_lib.base.errors import Reason
from caisson_lib.rpc.serve import service_of
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub
from caisson_proto.vmm.v1 import store_pb2
from caisson_scheduler.controllers import stored_bytes
from caisson_scheduler.db import objects
from caisson_vmm.model.pages import PAGE
from caisson_vmm.rpc.objects import ObjectServicer
from caisson_vmm.store.gc.loop import GcLoop
from caisson_vmm.worker.keys import WorkerKeys
from tests.scheduler.cluster import eventually, refused
from tests.support.stored import flip, local_store, put_plain


class Site:
    async def start(self, cluster, folder):
        self.cluster, self.store = cluster, local_store(folder)
        self.bucket, self.gc = self.store.bucket, GcLoop(self.store, list)
        served = {service_of(store_pb2): ObjectServicer(self.store, self.gc)}
        self.worker = await cluster.add_worker("two", served)
        cluster.workers.remove(cluster.worker)
        self.scheduler = await cluster.scheduler()
        fleet = FleetServiceStub(self.scheduler._channel)
        self.store.keys = WorkerKeys(fleet, SimpleNamespace(worker_id="two"))
        return self

    async def plain_volume(self, scope, name):
        """As an earlier release left it. Gives its object."""
        await self.scheduler.call("CreateVolume", caller=scope, name=name, size_mib=16)
        return await self.make_plain("SELECT revision_id FROM volumes WHERE name = $1", name)

    async def make_plain(self, query, argument):
        ((object_id,),) = await self.cluster.sql(query, argument)
        await self.cluster.sql("UPDATE objects SET plain = true WHERE id = $1", object_id)
        put_plain(self.bucket, object_id, object_id.encode().ljust(PAGE))
        return object_id

    async def run(self, verb):
        """What each damaged object affects."""
        self.store.keys._held.clear()
        damage = [d async for each in self.scheduler.stream(f"{verb}Store") for d in each.damage]
        return {d.object_id: [(e.kind, e.name or e.id, e.scope) for e in d.affects] for d in damage}

    async def plain(self):
        return [row[0] for row in await self.cluster.sql("SELECT id FROM objects WHERE plain")]


@pytest.fixture
async def site(cluster, tmp_path):
    return await Site().start(cluster, tmp_path)


async def test_an_upgrade_leaves_nothing_plain_and_version_1_cannot_be_put_back(site):
    ours, _ = [await site.plain_volume(scope, scope) for scope in "ab"]
    put_plain(site.bucket, "cache-old", b"c" * PAGE)
    put_plain(site.bucket, "image-old", b"i" * PAGE)
    old = {
        e.key: site.bucket.get(e.key) for f in ("objects", "chunks") for e in site.bucket.list(f)
    }
    assert await site.run("Verify") == await site.run("Upgrade") == await site.run("Verify") == {}
    assert not await site.plain() and len([*site.bucket.list("objects")]) == 2
    assert not old.keys() & {entry.key for entry in site.bucket.list("chunks")}

    for key in old:
        if key.startswith("chunks") or key.endswith(ours):
            site.bucket.put(key, old[key])
    assert await site.run("Verify") == await site.run("Upgrade") == {ours: [("volume", "a", "a")]}


async def test_the_worker_has_one_tenants_key_at_a_time_and_none_afterwards(site, monkeypatch):
    ours, _ = [await site.plain_volume(scope, scope) for scope in "ab"]
    loop, get, loans = asyncio.get_running_loop(), site.store.keys._get, set()

    def watched(request):
        asking = site.cluster.sql("SELECT DISTINCT unnest(tenants) FROM key_loans")
        loans.add(tuple(row[0] for row in asyncio.run_coroutine_threadsafe(asking, loop).result()))
        return get(request)

    monkeypatch.setattr(site.store.keys, "_get", watched)
    for verb in ("Upgrade", "Verify"):
        loans.clear()
        assert await site.run(verb) == {} and loans == {("a",), ("b",)}
    site.store.keys._held.clear()
    with refused(Reason.STORE_UNAVAILABLE, "no work that needs this key"):
        await asyncio.to_thread(site.store.manifest, ours)


async def test_damage_and_loss_are_named_by_what_they_affect(site):
    await site.plain_volume("a", "whole")
    volume = await site.plain_volume("a", "data")
    box = await site.scheduler.create(caller="a", volumes=[{"volume": "data", "path": "/v"}])
    source = await site.scheduler.create(caller="b")
    saved = await site.scheduler.snapshot(source, caller="b", name="saved")
    copy = await site.scheduler.create(caller="b", template="saved")
    await site.scheduler.do("Delete", source, caller="b")
    image = await site.make_plain("SELECT image_id FROM snapshots WHERE id = $1", saved.id)
    site.bucket.put(f"objects/{volume}", flip(site.bucket.get(f"objects/{volume}")))
    site.bucket.delete(f"objects/{image}")
    expected = {
        volume: [("sandbox", box.id, "a"), ("volume", "data", "a")],
        image: [("sandbox", copy.id, "b"), ("snapshot", "saved", "b")],
    }
    assert await site.run("Verify") == await site.run("Upgrade") == expected
    assert sorted(await site.plain()) == sorted(expected)


async def test_a_template_and_the_sandboxes_that_run_on_it_are_named(site):
    box, _ = [await site.scheduler.create(caller=scope) for scope in "ab"]
    for statement in (
        "INSERT INTO objects (id) VALUES ('lost')",
        "INSERT INTO templates (id, name, scope) VALUES ('t', 'built', 'a')",
        """INSERT INTO builds (id, template_id, state, tags, cpus, memory_mib, disk_mib, object_id)
        VALUES ('b', 't', 'ready', '{}', 1, 512, 512, 'lost')""",
        "INSERT INTO template_tags VALUES ('t', 'default', 'b', 'epoch')",
        "UPDATE sandboxes SET template = 'built'",
    ):
        await site.cluster.sql(statement)
    affected = [("sandbox", box.id, "a"), ("template", "built:default", "a")]
    assert await site.run("Verify") == {"lost": affected}


async def test_what_an_erased_key_leaves_is_damage_only_if_something_needs_it(site):
    volume = await site.plain_volume("a", "data")
    await site.run("Upgrade")
    site.bucket.copy(f"objects/{volume}", "objects/cache-left")
    assert (await site.run("Verify")).keys() == {"cache-left"}
    await site.cluster.sql("DELETE FROM tenant_keys")
    assert (await site.run("Verify")).keys() == {volume}


async def test_an_upgrade_waits_for_old_workers_and_for_a_backup(site):
    await site.plain_volume("a", "data")
    site.cluster.worker.encrypts = False
    site.cluster.workers.append(site.cluster.worker)
    await site.scheduler.heartbeat()
    with refused(Reason.WRONG_STATE, "these first: one"):
        await site.run("Upgrade")
    assert await site.run("Verify") == {}
    await site.cluster.sql("DELETE FROM workers WHERE id = 'one'")
    backup = await asyncpg.connect(site.cluster.url)
    await objects.pause_gc(backup)
    with refused(Reason.WRONG_STATE, "A backup is being taken"):
        await site.run("Upgrade")
    await backup.execute("SELECT pg_advisory_unlock_all()")
    await backup.close()
    assert await site.plain() and await site.run("Upgrade") == {} and not await site.plain()


async def test_an_object_that_is_deleted_during_its_rewrite_goes_afterwards(site, monkeypatch):
    volume = await site.plain_volume("a", "data")
    loop, put = asyncio.get_running_loop(), site.store.put_manifest

    async def delete():
        await site.scheduler.call("DeleteVolume", caller="a", name="data")
        await asyncio.sleep(0.4)
        assert volume in site.worker.objects

    def put_late(*arguments, **options):
        asyncio.run_coroutine_threadsafe(delete(), loop).result()
        return put(*arguments, **options)

    monkeypatch.setattr(site.store, "put_manifest", put_late)
    assert await site.run("Upgrade") == {}
    await eventually(lambda: volume not in site.worker.objects)


async def test_usage_has_each_tenants_stored_bytes(site, monkeypatch):
    async def stored(caller=""):
        found = (await site.scheduler.call("ListUsage", caller=caller)).usages
        return {each.scope: each.stored_bytes for each in found if each.HasField("stored_bytes")}

    monkeypatch.setattr(stored_bytes, "_FRESH_SECONDS", 0)
    for scope, name in (("a", "one"), ("a/team", "two"), ("b", "three")):
        await site.plain_volume(scope, name)
    assert await stored() == {}
    await site.run("Upgrade")
    found, total = await stored(), sum(chunk.size for chunk in site.bucket.list("chunks"))
    assert found.keys() == {"", "a", "b"} and found["a"] > found["b"] > 0
    assert found[""] == found["a"] + found["b"] == total
    assert await stored("b") == {"b": found["b"]}
    await site.cluster.sql("UPDATE workers SET online_until = 'epoch'")
    assert await stored() == found
