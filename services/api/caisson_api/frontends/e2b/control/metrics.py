"""A sandbox's use of CPU, memory and disk."""

import asyncio
from collections.abc import Sequence
from typing import Any

from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.control import views
from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_api.routing.router import Router
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import sandbox_pb2 as pb

_MAX_SANDBOXES = 100

routes = Routes()


class Span(Fields):
    start: int = 0
    end: int = 2**63


class Several(Fields):
    sandbox_ids: str


async def samples_of(router: Router, sandbox_id: str) -> Sequence[pb.Usage]:
    found: pb.GetSandboxMetricsResponse = await router.unary(
        pb.GetSandboxMetricsRequest(sandbox_id=sandbox_id)
    )
    return found.samples


def _view(sandbox: pb.Sandbox, sample: pb.Usage) -> dict[str, Any]:
    return {
        "timestamp": sample.time.ToJsonString(),
        "timestampUnix": sample.time.seconds,
        "cpuCount": sandbox.shape.cpus,
        "cpuUsedPct": sample.cpu_permille / 10,
        "memUsed": sample.memory_used_bytes,
        "memCache": sample.memory_cached_bytes,
        "memTotal": sample.memory_total_bytes,
        "diskUsed": sample.disk_used_bytes,
        "diskTotal": sample.disk_total_bytes,
    }


@routes.on("GET", "/sandboxes/{sandbox_id}/metrics")
async def metrics(ctx: E2bContext) -> Response:
    span, sandbox = ctx.query(Span), await views.named_sandbox(ctx)
    samples = await samples_of(ctx.router, sandbox.id)
    return JSONResponse(
        [_view(sandbox, each) for each in samples if span.start <= each.time.seconds <= span.end]
    )


async def _latest(router: Router, sandbox_id: str) -> dict[str, Any] | None:
    try:
        sandbox = (await router.unary(pb.GetSandboxRequest(sandbox_id=sandbox_id))).sandbox
        running = sandbox.state == pb.SANDBOX_STATE_RUNNING
        samples = await samples_of(router, sandbox.id) if running else ()
    except CaissonError as error:
        if error.reason not in (Reason.SANDBOX_NOT_FOUND, Reason.SANDBOX_LOST):
            raise
        return None
    return _view(sandbox, samples[-1]) if samples else None


@routes.on("GET", "/sandboxes/metrics")
async def latest(ctx: E2bContext) -> Response:
    """A sandbox that is unknown, or does not run, is left out."""
    ids = sorted(set(ctx.query(Several).sandbox_ids.split(",")) - {""})
    if len(ids) > _MAX_SANDBOXES:
        raise E2bError(400, f"sandbox_ids: give at most {_MAX_SANDBOXES}.")
    found = await asyncio.gather(*(_latest(ctx.router, each) for each in ids))
    pairs = zip(ids, found, strict=True)
    return JSONResponse({"sandboxes": {each: view for each, view in pairs if view}})
