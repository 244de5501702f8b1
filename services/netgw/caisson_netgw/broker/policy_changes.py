"""Hears from the vault whose effective policy has changed."""

import asyncio
import logging
from collections.abc import Callable

from caisson_lib.base.errors import CaissonError
from caisson_lib.rpc.dial import opened
from caisson_netgw.vault_client import VaultClient
from caisson_proto.vault.v1 import gateway_pb2 as pb

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 60
_REWATCH_SECONDS = 0.25


async def watch_policy_changes(
    vault: VaultClient, changed: Callable[[pb.WatchRightsResponse], None]
) -> None:
    """Each stream starts by naming everyone, so nothing is missed between two of them."""
    loop = asyncio.get_running_loop()
    request = pb.WatchRightsRequest(worker_id=vault.worker_id)
    logged = False
    while True:
        try:
            async with (
                asyncio.timeout(_SILENCE_SECONDS) as silence,
                opened(vault.stub.WatchRights(request)) as changes,
            ):
                async for change in changes:
                    silence.reschedule(loop.time() + _SILENCE_SECONDS)
                    logged = False
                    if change.scopes or change.sandbox_ids:
                        changed(change)
        except (CaissonError, TimeoutError) as error:
            if not logged:
                log.warning("cannot watch for policy changes", extra={"error": str(error)})
            logged = True
        await asyncio.sleep(_REWATCH_SECONDS)
