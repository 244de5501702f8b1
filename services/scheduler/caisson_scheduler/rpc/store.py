"""StoreService."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass

from caisson_proto.api.v1 import store_pb2 as pb
from caisson_scheduler.controllers.store import StoreController


@dataclass
class StoreServicer:
    store: StoreController

    async def VerifyStore(
        self, request: pb.VerifyStoreRequest
    ) -> AsyncIterator[pb.VerifyStoreResponse]:
        async with aclosing(self.store.verify()) as steps:
            async for progress, damage in steps:
                yield pb.VerifyStoreResponse(progress=progress, damage=damage)

    async def UpgradeStore(
        self, request: pb.UpgradeStoreRequest
    ) -> AsyncIterator[pb.UpgradeStoreResponse]:
        async with aclosing(self.store.upgrade()) as steps:
            async for progress, damage in steps:
                yield pb.UpgradeStoreResponse(progress=progress, damage=damage)
