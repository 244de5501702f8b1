"""A sandbox's use of CPU, memory and disk."""

from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.control import views
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_proto.api.v1.sandbox_pb2 import GetSandboxMetricsRequest

routes = Routes()


class Span(Fields):
    start: int = 0
    end: int = 2**63


@routes.on("GET", "/sandboxes/{sandbox_id}/metrics")
async def metrics(ctx: E2bContext) -> Response:
    span, sandbox = ctx.query(Span), await views.named_sandbox(ctx)
    samples = (await ctx.router.unary(GetSandboxMetricsRequest(sandbox_id=sandbox.id))).samples
    return JSONResponse(
        [
            {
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
            for sample in samples
            if span.start <= sample.time.seconds <= span.end
        ]
    )
