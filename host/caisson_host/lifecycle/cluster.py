"""Calls that an operator makes as one of a cluster's members."""

import asyncio
import time

import click
import grpc

from caisson_host.installation import health
from caisson_host.installation.control import say
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.home import Home
from caisson_lib.rpc.transport import Transport
from caisson_lib.settings import Settings, load_settings
from caisson_proto.scheduler.v1.fleet_pb2 import LeaveRequest
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub
from caisson_proto.vault.v1.authentication_pb2 import IssueRootKeyRequest
from caisson_proto.vault.v1.authentication_pb2_grpc import AuthenticationServiceStub

_START_SECONDS = 120


def issue_admin_key() -> str:
    home = load_settings().home
    _wait_for_vault(home)
    with health.connect(home, "vault") as channel:
        vault = AuthenticationServiceStub(channel)
        try:
            return vault.IssueRootKey(IssueRootKeyRequest(), timeout=health.TIMEOUT_SECONDS).key
        except grpc.RpcError:
            raise click.ClickException(
                f"No vault answers in {home.runtime}. Run this where one runs, as its user, and "
                "with its CAISSON_HOME and CAISSON_RUNTIME_DIR."
            ) from None


def _wait_for_vault(home: Home) -> None:
    """systemd makes a vault's run-time folder, and calls it started, well before it answers."""
    if home.runtime.parent.exists() and not health.is_serving(home, "vault"):
        say(f"Waiting for a vault in {home.runtime}.")
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline and not health.is_serving(home, "vault"):
            time.sleep(1)


def leave_cluster(timeout: float) -> None:
    settings = load_settings()
    if not settings.cluster.enabled:
        raise click.ClickException("This installation is one host. Use `caisson down`.")
    if problem := asyncio.run(_leave(settings, time.monotonic() + timeout)):
        raise click.ClickException(problem)


async def _leave(settings: Settings, deadline: float) -> str:
    problem = ""
    async with Transport(settings, "vmm").dial("scheduler") as channel:
        fleet, request = FleetServiceStub(channel), LeaveRequest(worker_id=settings.worker_id)
        while time.monotonic() < deadline:
            try:
                if not (left := (await fleet.Leave(request, timeout=10)).sandboxes):
                    return ""
                problem = f"This worker still has {left} sandboxes."
            except CaissonError as error:
                problem = error.message
                if error.reason not in (Reason.UNAVAILABLE, Reason.DEADLINE_EXCEEDED):
                    break
            await asyncio.sleep(1)
    return problem
