"""A sandbox as E2B's SDKs see it."""

from datetime import UTC, datetime, timedelta
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp
from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.default_template import e2b_name
from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.routes import E2bContext
from caisson_api.model.tokens import Purpose
from caisson_proto.api.v1 import sandbox_pb2 as pb

# The SDKs decide by this which in-sandbox features to use.
ENVD_VERSION = "0.6.4"
# A sandbox in any other state does not exist for E2B.
STATES = {
    pb.SANDBOX_STATE_RUNNING: "running",
    pb.SANDBOX_STATE_PAUSED: "paused",
    pb.SANDBOX_STATE_SUSPENDED: "paused",
}
_NEVER = timedelta(days=36500)


def existing(sandbox: pb.Sandbox) -> pb.Sandbox:
    # A 404 would tell the SDKs that it is gone for good, and `paused` that it needs a connect.
    if sandbox.recovering or sandbox.preempted:
        sandbox.state = pb.SANDBOX_STATE_RUNNING
    if sandbox.state not in STATES:
        why = f": {sandbox.state_reason}" if sandbox.state_reason else ""
        raise E2bError(404, f"Sandbox {sandbox.id} was not found{why}.")
    return sandbox


async def named_sandbox(ctx: E2bContext) -> pb.Sandbox:
    request = pb.GetSandboxRequest(sandbox_id=ctx.param("sandbox_id"))
    return existing((await ctx.router.unary(request)).sandbox)


def moment(time: Timestamp) -> datetime:
    return time.ToDatetime(UTC)


def _identity(ctx: E2bContext, sandbox: pb.Sandbox) -> dict[str, Any]:
    return {
        "sandboxID": sandbox.id,
        "templateID": e2b_name(sandbox.template, ctx.settings),
        "alias": e2b_name(sandbox.template_name, ctx.settings),
        "clientID": "caisson",
        "envdVersion": ENVD_VERSION,
    }


async def handle(ctx: E2bContext, sandbox: pb.Sandbox) -> dict[str, Any]:
    """All that a client needs to work in the sandbox."""
    return _identity(ctx, sandbox) | {
        "domain": ctx.settings.ingress.netloc,
        "envdAccessToken": await ctx.signed_urls.mint(sandbox.id),
        "trafficAccessToken": await ctx.tokens.mint(Purpose.TRAFFIC, sandbox.id),
    }


def _end(sandbox: pb.Sandbox) -> datetime:
    if sandbox.state == pb.SANDBOX_STATE_SUSPENDED:
        return moment(sandbox.update_time)
    mortal = sandbox.HasField("end_time")
    end = moment(sandbox.end_time) if mortal else moment(sandbox.create_time) + _NEVER
    return min(end, moment(sandbox.deadline)) if sandbox.HasField("deadline") else end


def summary(ctx: E2bContext, sandbox: pb.Sandbox) -> dict[str, Any]:
    ends = [getattr(sandbox, name) for name in ("deadline", "end_time") if sandbox.HasField(name)]
    retained = sandbox.state == pb.SANDBOX_STATE_SUSPENDED and ends
    return _identity(ctx, sandbox) | {
        "state": STATES[sandbox.state],
        "startedAt": sandbox.create_time.ToJsonString(),
        "endAt": _end(sandbox).isoformat(),
        "cpuCount": sandbox.shape.cpus,
        "memoryMB": sandbox.shape.memory_mib,
        "diskSizeMB": sandbox.shape.disk_mib,
        "metadata": dict(sandbox.labels),
        "pausedRetentionSeconds": sandbox.timers.retention_seconds or None,
        "expiresAt": min(ends, key=moment).ToJsonString() if retained else None,
        "volumeMounts": [
            {"name": mount.volume, "path": mount.path}
            for mount in sandbox.volumes
            if not mount.private_copy
        ],
    }


def page(body: object, next_token: str) -> Response:
    return JSONResponse(body, headers={"x-next-token": next_token} if next_token else None)
