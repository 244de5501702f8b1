"""ObjectService."""

import asyncio
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from itertools import compress

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.failpoints import failpoint
from caisson_proto.vmm.v1 import store_pb2 as pb
from caisson_vmm.builds import cache
from caisson_vmm.model.errors import CorruptError, storage_errors
from caisson_vmm.store.disk_set import DiskSet, batches
from caisson_vmm.store.gc.loop import GcLoop
from caisson_vmm.store.gc.marks import last_report, object_ids
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.parallel import in_parallel
from caisson_vmm.store.upgrade import plain_ids, upgrade
from caisson_vmm.store.verify import Verifier, owners_of, problem_of

# Anything else in the folder is no object, and nothing can name it.
_ID = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]*")
_PAGE = 1000


@dataclass
class ObjectServicer:
    objects: Objects
    gc: GcLoop

    async def ListObjects(
        self, request: pb.ListObjectsRequest
    ) -> AsyncIterator[pb.ListObjectsResponse]:
        def describe(object_id: str) -> pb.ListObjectsResponse.Object:
            owners = sorted(owners_of(self.objects.bucket, object_id))
            return pb.ListObjectsResponse.Object(id=object_id, owners=owners)

        with storage_errors("list the store"), DiskSet(self.objects.cache.root) as ids:
            await asyncio.to_thread(
                ids.update, filter(_ID.fullmatch, object_ids(self.objects.bucket))
            )
            total = await asyncio.to_thread(len, ids)
            pages = (in_parallel(describe, page) for page in batches(ids, _PAGE))
            while page := await asyncio.to_thread(next, pages, None):
                yield pb.ListObjectsResponse(objects=page, total=total)

    async def FindMissing(self, request: pb.FindMissingRequest) -> pb.FindMissingResponse:
        ids = request.object_ids
        missing = await asyncio.to_thread(in_parallel, lambda i: not self.objects.exists(i), ids)
        return pb.FindMissingResponse(object_ids=compress(ids, missing))

    async def VerifyObjects(
        self, requests: AsyncIterator[pb.VerifyObjectsRequest]
    ) -> AsyncIterator[pb.VerifyObjectsResponse]:
        with storage_errors("verify the store"), DiskSet(self.objects.cache.root) as whole:
            async for request in requests:
                verifier = Verifier(self.objects, whole)
                problem = await asyncio.to_thread(verifier.problem, request.object_id)
                yield pb.VerifyObjectsResponse(problem=problem, read_bytes=verifier.read_bytes)

    async def UpgradeObjects(
        self, requests: AsyncIterator[pb.UpgradeObjectsRequest]
    ) -> AsyncIterator[pb.UpgradeObjectsResponse]:
        with storage_errors("upgrade the store"), DiskSet(self.objects.cache.root) as whole:
            rewrite = partial(upgrade, self.objects, Verifier(self.objects, whole))
            async for request in requests:
                response = pb.UpgradeObjectsResponse()
                try:
                    response.added_bytes = await asyncio.to_thread(rewrite, request.object_id)
                except (CorruptError, CaissonError, OSError) as error:
                    response.problem = problem_of(error)
                finally:
                    self.gc.request()
                await failpoint("vmm.upgrade.rewritten")
                yield response

    async def FinishUpgrade(self, request: pb.FinishUpgradeRequest) -> pb.FinishUpgradeResponse:
        def drop_cache() -> list[str]:
            others: list[str] = []
            for page in batches(filter(_ID.fullmatch, plain_ids(self.objects.bucket)), _PAGE):
                self.objects.delete(*filter(cache.is_entry, page))
                others = [*others, *(name for name in page if not cache.is_entry(name))][:_PAGE]
            return others

        left = await asyncio.to_thread(drop_cache)
        await self.gc.run(even_if_early=True)
        return pb.FinishUpgradeResponse(plain_ids=left)

    async def GetSweepReport(self, request: pb.GetSweepReportRequest) -> pb.GetSweepReportResponse:
        report = await asyncio.to_thread(last_report, self.objects.bucket)
        return pb.GetSweepReportResponse(report=report)
