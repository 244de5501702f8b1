"""Verifies and upgrades the store. One worker does the work, with one tenant's key at a time."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection, Database
from caisson_lib.rpc.dial import in_turns, opened
from caisson_proto.api.v1.store_pb2 import Damage, StoreProgress
from caisson_proto.vmm.v1 import store_pb2 as pb
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db import dependents, object_keys, objects, tenant_keys
from caisson_scheduler.keys.loans import lending
from caisson_scheduler.placement.worker_cache import WorkerCache

_PAGE = 1000
_MISSING = "its manifest is missing"
_UNKNOWN = "it is not encrypted, and the database has no record that it may be so"

Step = tuple[StoreProgress, list[Damage]]


@dataclass
class StoreController:
    database: Database
    vmm: VmmClient
    worker_cache: WorkerCache

    async def verify(self) -> AsyncGenerator[Step, None]:
        address = await self.database.query(self.worker_cache.any_current_address)
        worker, progress = self.vmm.objects(address), StoreProgress()
        yield progress, []
        async with (
            opened(worker.ListObjects(pb.ListObjectsRequest())) as pages,
            in_turns(worker.VerifyObjects) as check,
        ):
            async for page in pages:
                progress.total_objects = page.total
                groups = await self.database.query(_by_tenants, page.objects)
                for (tenants, has_keys), ids in groups.items():
                    async with lending(self.database, address, tenants):
                        for object_id in ids:
                            found = await check(pb.VerifyObjectsRequest(object_id=object_id))
                            progress.objects += 1
                            progress.bytes += found.read_bytes
                            # What an erased tenant left is only garbage.
                            damage = await self._damage(object_id, found.problem, has_keys)
                            yield progress, damage
        after = ""
        while ids := await self.database.query(dependents.page_of_objects, after, _PAGE):
            after = ids[-1]
            yield progress, await self._missing(address, ids)

    async def upgrade(self) -> AsyncGenerator[Step, None]:
        await self._require_upgraded_workers()
        address = await self.database.query(self.worker_cache.any_current_address)
        worker, after = self.vmm.objects(address), ""
        progress = StoreProgress(total_objects=await self.database.query(object_keys.count_plain))
        yield progress, []
        async with in_turns(worker.UpgradeObjects) as rewrite:
            while page := await self.database.query(object_keys.list_plain, after, _PAGE):
                after = page[-1].id
                for each in page:
                    async with (
                        lending(self.database, address, [each.tenant]),
                        self.database.transaction() as connection,
                    ):
                        if not await objects.keep_for_rewrite(connection, each.id):
                            continue
                        done = await rewrite(pb.UpgradeObjectsRequest(object_id=each.id))
                        await failpoint("scheduler.upgrade.rewritten")
                        if not done.problem:
                            await object_keys.mark_encrypted(connection, each)
                    progress.objects += not done.problem
                    progress.bytes += done.added_bytes
                    yield progress, await self._damage(each.id, done.problem, False)
        left = await worker.FinishUpgrade(pb.FinishUpgradeRequest(), timeout=None)
        for object_id in await self.database.query(object_keys.not_known_plain, left.plain_ids):
            yield progress, await self._damage(object_id, _UNKNOWN, True)

    async def _require_upgraded_workers(self) -> None:
        known = await self.database.query(self.worker_cache.exact)
        if old := [each.id for each in known if not (each.report.encrypts or each.lost)]:
            raise CaissonError(
                Reason.WRONG_STATE,
                "Workers of an earlier release could not read an encrypted store. Upgrade or "
                f"remove these first: {', '.join(sorted(old)[:20])}.",
            )

    async def _missing(self, address: str, ids: Sequence[str]) -> list[Damage]:
        """Looks a second time once an object has dependents, as it may just have been written."""

        async def missing(among: Sequence[str]) -> Sequence[str]:
            request = pb.FindMissingRequest(object_ids=among)
            return (await self.vmm.objects(address).FindMissing(request, timeout=None)).object_ids

        needed = [i for i in await missing(ids) if await self._damage(i, _MISSING, False)]
        return [d for i in await missing(needed) for d in await self._damage(i, _MISSING, False)]

    async def _damage(self, object_id: str, problem: str, even_if_unused: bool) -> list[Damage]:
        if not problem:
            return []
        affects = await self.database.query(dependents.of_object, object_id)
        found = Damage(object_id=object_id, problem=problem, affects=affects)
        return [found] if affects or even_if_unused else []


async def _by_tenants(
    connection: Connection, listed: Sequence[pb.ListObjectsResponse.Object]
) -> dict[tuple[tuple[str, ...], bool], list[str]]:
    """Ids, by whose keys they need, and by whether all of those keys still exist."""
    tenants = await tenant_keys.tenants_by_owner(
        connection, [*{owner for each in listed for owner in each.owners}]
    )
    recorded = await object_keys.tenants_to_read(connection, [each.id for each in listed])
    groups = defaultdict(list)
    for each in listed:
        named = [tenants[owner] for owner in each.owners if owner in tenants]
        needed = tuple(sorted({*named, *recorded.get(each.id, ())}))
        groups[needed, len(named) == len(each.owners)].append(each.id)
    return groups
