"""Hears from the vault whose rights have changed."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from caisson_lib.base.errors import CaissonError
from caisson_lib.rpc.dial import opened
from caisson_proto.vault.v1.gateway_pb2 import WatchRightsRequest, WatchRightsResponse

if TYPE_CHECKING:
    from caisson_proto.vault.v1.gateway_pb2_grpc import GatewayServiceAsyncStub

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 60
_RETRY_SECONDS = 0.25


async def watch_rights(
    vault: "GatewayServiceAsyncStub", worker_id: str, changed: Callable[[WatchRightsResponse], None]
) -> None:
    """Each stream starts by naming everyone, so nothing is missed between two of them."""
    loop = asyncio.get_running_loop()
    request = WatchRightsRequest(worker_id=worker_id)
    complained = False
    while True:
        try:
            async with (
                asyncio.timeout(_SILENCE_SECONDS) as silence,
                opened(vault.WatchRights(request)) as changes,
            ):
                async for change in changes:
                    silence.reschedule(loop.time() + _SILENCE_SECONDS)
                    complained = False
                    if change.scopes or change.sandbox_ids:
                        changed(change)
        except (CaissonError, TimeoutError) as error:
            if not complained:
                log.warning("not hearing of changes to rights", extra={"error": str(error)})
            complained = True
        await asyncio.sleep(_RETRY_SECONDS)
