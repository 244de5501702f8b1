"""Timeouts, and how long a paused sandbox is kept."""

from typing import Annotated

from pydantic import Field

from caisson_api.frontends.e2b.control import views
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_proto.api.v1 import sandbox_pb2 as pb

DEFAULT_TIMEOUT = 300
# The default of the routes that the SDKs no longer call, and the least that a refresh gives.
SHORT_TIMEOUT = 15
Seconds = Annotated[int, Field(ge=0, lt=2**32)]
Retention = Annotated[int | None, Field(ge=1, lt=2**32)]

routes = Routes()


class SetTimeout(Fields):
    timeout: Seconds


class Refresh(Fields):
    duration: Seconds = SHORT_TIMEOUT


class SetRetention(Fields):
    pausedRetentionSeconds: Retention


def timeout(seconds: int) -> pb.Timers:
    """Zero means at once on E2B, and never here."""
    return pb.Timers(timeout_seconds=max(seconds, 1))


async def retime(ctx: E2bContext, timers: pb.Timers, extend_only: bool = False) -> pb.Sandbox:
    request = pb.UpdateSandboxRequest(
        sandbox_id=ctx.param("sandbox_id"), timers=timers, extend_only=extend_only
    )
    sandbox: pb.Sandbox = (await ctx.router.unary(request)).sandbox
    return sandbox


@routes.on("POST", "/sandboxes/{sandbox_id}/timeout")
async def set_timeout(ctx: E2bContext) -> None:
    views.existing(await retime(ctx, timeout((await ctx.body(SetTimeout)).timeout)))


@routes.on("POST", "/sandboxes/{sandbox_id}/refreshes")
async def refresh(ctx: E2bContext) -> None:
    seconds = max((await ctx.body(Refresh)).duration, SHORT_TIMEOUT)
    views.existing(await retime(ctx, timeout(seconds), extend_only=True))


@routes.on("PUT", "/sandboxes/{sandbox_id}/paused-retention")
async def set_retention(ctx: E2bContext) -> None:
    seconds = (await ctx.body(SetRetention)).pausedRetentionSeconds
    views.existing(await retime(ctx, pb.Timers(retention_seconds=seconds or 0)))
