"""E2B's pause is durable, so it is Caisson's suspend. Its connect is the way back."""

from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.control import views
from caisson_api.frontends.e2b.control.timers import (
    DEFAULT_TIMEOUT,
    SHORT_TIMEOUT,
    Seconds,
    retime,
    timeout,
)
from caisson_api.frontends.e2b.errors import E2bError, unsupported
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import sandbox_pb2 as pb
from caisson_proto.api.v1.process_pb2 import ListProcessesRequest

routes = Routes()


class Pause(Fields):
    memory: bool = True
    requireHealthyGuest: bool = False


class Connect(Fields):
    timeout: Seconds = DEFAULT_TIMEOUT
    memory: bool = True
    cpuCount: int | None = None
    memoryMB: int | None = None


class Resume(Fields):
    timeout: Seconds = SHORT_TIMEOUT
    memory: bool = True
    autoPause: bool | None = None


async def _require_healthy(ctx: E2bContext, sandbox: pb.Sandbox) -> None:
    try:
        await ctx.router.unary(ListProcessesRequest(sandbox_id=sandbox.id))
    except CaissonError as error:
        if error.reason == Reason.GUEST_FAULT:
            raise E2bError(503, error.message) from None
        # It is asleep by now, which the suspend will find.
        if error.reason != Reason.WRONG_STATE:
            raise


@routes.on("POST", "/sandboxes/{sandbox_id}/pause")
async def pause(ctx: E2bContext) -> None:
    asked, sandbox = await ctx.body(Pause), await views.named_sandbox(ctx)
    if sandbox.state == pb.SANDBOX_STATE_SUSPENDED:
        raise E2bError(409, f"Sandbox {sandbox.id} is already paused.")
    # A guest that does not answer cannot flush its disks, and without its memory that loses files.
    if sandbox.state == pb.SANDBOX_STATE_RUNNING and (
        asked.requireHealthyGuest or not asked.memory
    ):
        await _require_healthy(ctx, sandbox)
    await ctx.router.unary(
        pb.SuspendSandboxRequest(sandbox_id=sandbox.id, disks_only=not asked.memory)
    )


@routes.on("POST", "/sandboxes/{sandbox_id}/connect", "/v2/sandboxes/{sandbox_id}/connect")
async def connect(ctx: E2bContext) -> Response:
    asked = await ctx.body(Connect)
    if asked.cpuCount or asked.memoryMB:
        shape = (await views.named_sandbox(ctx)).shape
        same_cpus = asked.cpuCount in (None, shape.cpus)
        if not (same_cpus and asked.memoryMB in (None, shape.memory_mib)):
            raise unsupported("a new cpuCount or memoryMB on resume", "A sandbox keeps its size.")
    # First, so that the timeout cannot fall between the resume and its extension.
    sandbox = await retime(ctx, timeout(asked.timeout), extend_only=True)
    if sandbox.state == pb.SANDBOX_STATE_RUNNING or sandbox.recovering or sandbox.preempted:
        return JSONResponse(await views.handle(ctx, sandbox))
    return await _wake(ctx, sandbox, asked.memory)


@routes.on("POST", "/sandboxes/{sandbox_id}/resume")
async def resume(ctx: E2bContext) -> Response:
    """The older route, which refuses a running sandbox and can shorten the timeout."""
    asked, sandbox = await ctx.body(Resume), await views.named_sandbox(ctx)
    if sandbox.state == pb.SANDBOX_STATE_RUNNING:
        raise E2bError(409, f"Sandbox {sandbox.id} is already running.")
    timers = timeout(asked.timeout)
    if asked.autoPause not in (None, bool(sandbox.timers.on_timeout)):
        pauses = asked.autoPause
        timers.on_timeout = pb.TIMEOUT_ACTION_SUSPEND if pauses else pb.TIMEOUT_ACTION_UNSPECIFIED
    return await _wake(ctx, await retime(ctx, timers), asked.memory)


async def _wake(ctx: E2bContext, sandbox: pb.Sandbox, memory: bool) -> Response:
    cold = not memory and sandbox.state != pb.SANDBOX_STATE_PAUSED
    request = pb.ResumeSandboxRequest(
        sandbox_id=sandbox.id, cold=cold, wait_seconds=ctx.wait_seconds
    )
    async with ctx.exchange.while_connected():
        resumed = await ctx.router.unary(request)
    return JSONResponse(await views.handle(ctx, resumed.sandbox), 201)
