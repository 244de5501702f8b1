"""What envd tells of its sandbox: its health, its use of resources and its variables."""

from contextlib import aclosing

from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.control.metrics import samples_of
from caisson_api.frontends.e2b.envd.sandbox import SandboxGoneError, by_token
from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.routes import E2bContext, Routes
from caisson_proto.api.v1.file_pb2 import StatFileRequest
from caisson_proto.api.v1.process_pb2 import Command, StartProcessRequest
from caisson_proto.api.v1.sandbox_pb2 import GetSandboxRequest

# More than Linux gives a process by default.
_MAX_ENVIRONMENT_BYTES = 4 << 20
_PRINT_ENVIRONMENT = Command(argv=["cat", "/proc/self/environ"], cwd="/", timeout_ms=60_000)

routes = Routes()


@routes.on("GET", "/health", keyed=False)
async def health(ctx: E2bContext) -> None:
    """The agent is asked, so that a hung one does not pass for healthy."""
    sandbox = await by_token(ctx, "root")
    async with sandbox.translating():
        await ctx.router.unary(StatFileRequest(**sandbox.at("/")))


@routes.on("GET", "/metrics", keyed=False)
async def metrics(ctx: E2bContext) -> Response:
    sandbox = await by_token(ctx, "root")
    async with sandbox.translating():
        shape = (await ctx.router.unary(GetSandboxRequest(sandbox_id=sandbox.id))).sandbox.shape
        if not (samples := await samples_of(ctx.router, sandbox.id)):
            raise SandboxGoneError
    last = samples[-1]
    return JSONResponse(
        {
            "ts": last.time.seconds,
            "cpu_count": shape.cpus,
            "cpu_used_pct": last.cpu_permille / 10,
            "mem_total": last.memory_total_bytes,
            "mem_used": last.memory_used_bytes,
            "mem_cache": last.memory_cached_bytes,
            "mem_total_mib": last.memory_total_bytes >> 20,
            "mem_used_mib": last.memory_used_bytes >> 20,
            "disk_used": last.disk_used_bytes,
            "disk_total": last.disk_total_bytes,
        }
    )


@routes.on("GET", "/envs", keyed=False)
async def variables(ctx: E2bContext) -> Response:
    """Those that a command gets. No record has them all, so a command is asked."""
    sandbox, printed, code = await by_token(ctx, ""), bytearray(), None
    request = StartProcessRequest(sandbox_id=sandbox.id, command=_PRINT_ENVIRONMENT)
    async with sandbox.translating(), aclosing(ctx.router.server_stream(request)) as responses:
        async for response in responses:
            printed += response.event.stdout
            if len(printed) > _MAX_ENVIRONMENT_BYTES:
                break
            if response.event.HasField("exited"):
                code = response.event.exited.code
    if code != 0:
        raise E2bError(500, "`cat /proc/self/environ` fails in this sandbox. Run `env` instead.")
    pairs = (entry.partition("=") for entry in printed.decode(errors="replace").split("\0"))
    found = {name: value for name, equals, value in pairs if equals}
    return JSONResponse(found, headers={"cache-control": "no-store"})
