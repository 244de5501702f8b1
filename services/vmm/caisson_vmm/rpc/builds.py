"""BuilderService."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1 import builder_pb2 as pb
from caisson_vmm.builds import cache
from caisson_vmm.builds.build import Build
from caisson_vmm.builds.cache import BuildCache
from caisson_vmm.builds.deps import BuildDeps
from caisson_vmm.builds.log import BuildLog
from caisson_vmm.model.errors import storage_errors
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.gc.loop import GcLoop


@dataclass
class BuilderServicer:
    deps: BuildDeps
    gc: GcLoop

    async def RunBuild(self, request: pb.RunBuildRequest) -> AsyncIterator[pb.RunBuildResponse]:
        log = BuildLog()
        scope = await asyncio.to_thread(BuildCache, self.deps.objects, request.scope)
        work = asyncio.create_task(Build(self.deps, scope, request, log).run())
        work.add_done_callback(lambda _: log.news.set())
        try:
            while True:
                if lines := log.take():
                    yield pb.RunBuildResponse(lines=lines)
                elif work.done():
                    break
                else:
                    await log.news.wait()
            with storage_errors("build the template"):
                work.result()
        finally:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)
            self.gc.request()

    async def HasUpload(self, request: pb.HasUploadRequest) -> pb.HasUploadResponse:
        scope = await asyncio.to_thread(BuildCache, self.deps.objects, request.scope)
        present = await asyncio.to_thread(scope.claim_upload, request.name)
        return pb.HasUploadResponse(present=present)

    async def StoreUpload(
        self, requests: AsyncIterator[pb.StoreUploadRequest]
    ) -> pb.StoreUploadResponse:
        first = await anext(requests, pb.StoreUploadRequest())

        async def content() -> AsyncIterator[bytes]:
            request: pb.StoreUploadRequest | None = first
            while request is not None:
                yield request.data
                if request.last:
                    return
                request = await anext(requests, None)
            raise CaissonError(Reason.INVALID_ARGUMENT, "The upload was cut short. Send it again.")

        def store(path: Path) -> None:
            scope = BuildCache(self.deps.objects, first.scope)
            scope.put(scope.upload_id(first.name), Delta.of_file(path))
            scope.claim_upload(first.name)

        with storage_errors("keep the upload"):
            async with self.deps.scratch.holding(content(), "The upload") as file:
                await asyncio.to_thread(store, Path(file.name))
        return pb.StoreUploadResponse()

    async def expire_cache(self) -> None:
        if await asyncio.to_thread(cache.expire, self.deps.objects, self.deps.settings.vmm):
            self.gc.request()
