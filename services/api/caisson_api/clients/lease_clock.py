"""Keeps the clock of sandboxes' leases going, for as long as this api could take a renewal."""

import asyncio
from contextlib import suppress

from caisson_api.clients.channels import AuthenticationStub, FleetStub
from caisson_lib.base.errors import CaissonError
from caisson_proto.scheduler.v1.fleet_pb2 import TickLeasesRequest
from caisson_proto.vault.v1.authentication_pb2 import GetTokenKeyRequest

# The clock runs on for five seconds after each tick.
TICK_SECONDS = 2.0
_TIMEOUT_SECONDS = 5.0


async def tick(vault: AuthenticationStub, fleet: FleetStub) -> None:
    with suppress(CaissonError, TimeoutError):
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            # A renewal needs the vault too, for its key.
            await vault.GetTokenKey(GetTokenKeyRequest())
            await fleet.TickLeases(TickLeasesRequest())
