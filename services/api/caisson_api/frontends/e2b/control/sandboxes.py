"""Creating, copying, inspecting and ending sandboxes."""

import asyncio
from datetime import UTC, datetime
from typing import Any

from pydantic import Field
from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.control import views
from caisson_api.frontends.e2b.control.network import Network, ingress_of, stored_policy, view
from caisson_api.frontends.e2b.control.timers import DEFAULT_TIMEOUT, Retention, Seconds, timeout
from caisson_api.frontends.e2b.default_template import BASE, native_name
from caisson_api.frontends.e2b.errors import E2bError, unsupported
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_proto.api.v1 import sandbox_pb2 as pb

_SETTLE_PAUSES = (0.1, 0.2, 0.3, 0.4, *[0.5] * 38)

routes = Routes()


class AutoResume(Fields):
    enabled: bool = False


class Mount(Fields):
    name: str
    path: str


class Create(Fields):
    templateID: str = ""
    timeout: Seconds = DEFAULT_TIMEOUT
    cpuCount: int = Field(default=0, ge=0, lt=2**32)
    memoryMB: int = Field(default=0, ge=0, lt=2**32)
    metadata: dict[str, str] = Field(default_factory=dict)
    envVars: dict[str, str] = Field(default_factory=dict)
    volumeMounts: tuple[Mount, ...] = ()
    autoPause: bool = False
    autoPauseMemory: bool = True
    autoResume: AutoResume = AutoResume()
    pausedRetentionSeconds: Retention = None
    allow_internet_access: bool = True
    network: Network = Network()
    # Every sandbox needs its token, and the SDKs send it either way.
    secure: bool = True
    # The SDK itself starts the gateway, in the sandbox, and raises if the template has none.
    mcp: dict[str, Any] | None = None
    iam: dict[str, Any] | None = None


class Fork(Fields):
    count: int = Field(default=1, ge=1, le=100)
    timeout: Seconds = DEFAULT_TIMEOUT


def _timers(asked: Create) -> pb.Timers:
    timers = timeout(asked.timeout)
    timers.idle_suspend_seconds = 0
    timers.retention_seconds = asked.pausedRetentionSeconds or 0
    timers.manual_wake = not asked.autoResume.enabled
    if asked.autoPause:
        keeps = asked.autoPauseMemory
        timers.on_timeout = pb.TIMEOUT_ACTION_SUSPEND if keeps else pb.TIMEOUT_ACTION_SUSPEND_DISKS
    return timers


@routes.on("POST", "/sandboxes", "/v2/sandboxes")
async def create(ctx: E2bContext) -> Response:
    asked = await ctx.body(Create)
    if asked.iam and any(asked.iam.values()):
        raise unsupported("the option iam", "Store a credential as a secret instead.")
    request = pb.CreateSandboxRequest(
        template=native_name(asked.templateID.strip() or BASE, ctx.settings),
        shape=pb.Shape(cpus=asked.cpuCount, memory_mib=asked.memoryMB),
        env=asked.envVars,
        labels=asked.metadata,
        ingress=ingress_of(ctx, asked.network),
        policy=await stored_policy(ctx, asked.network, asked.allow_internet_access),
        timers=_timers(asked),
        volumes=[pb.VolumeMount(volume=each.name, path=each.path) for each in asked.volumeMounts],
        idempotency_key=ctx.request.headers.get("idempotency-key", ""),
        wait_seconds=ctx.wait_seconds,
    )
    # A template's first use outlasts the SDKs' wait, and nobody would know of the sandbox.
    async with ctx.exchange.while_connected():
        created = await ctx.router.unary(request)
    return JSONResponse(await views.handle(ctx, created.sandbox), 201)


@routes.on("POST", "/sandboxes/{sandbox_id}/fork")
async def fork(ctx: E2bContext) -> Response:
    asked = await ctx.body(Fork)
    request = pb.ForkSandboxRequest(
        sandbox_id=ctx.param("sandbox_id"),
        count=asked.count,
        timers=timeout(asked.timeout),
        wait_seconds=ctx.wait_seconds,
    )
    # Where the operator has made public the default, a private parent still has private forks.
    if ctx.settings.e2b_public_ports:
        request.ingress.public = (await views.named_sandbox(ctx)).ingress.public
    async with ctx.exchange.while_connected():
        forks = (await ctx.router.unary(request)).sandboxes
    return JSONResponse([{"sandbox": await views.handle(ctx, each)} for each in forks], 201)


@routes.on("GET", "/sandboxes/{sandbox_id}")
async def info(ctx: E2bContext) -> Response:
    sandbox = await views.named_sandbox(ctx)
    # On E2B a sandbox is never running after its timeout, so this waits for what is under way.
    for pause in _SETTLE_PAUSES:
        if not sandbox.HasField("deadline") or views.moment(sandbox.deadline) > datetime.now(UTC):
            break
        await asyncio.sleep(pause)
        sandbox = await views.named_sandbox(ctx)
    lifecycle = {
        "onTimeout": "pause" if sandbox.timers.on_timeout else "kill",
        "autoResume": not sandbox.timers.manual_wake,
    }
    return JSONResponse(views.summary(ctx, sandbox) | view(sandbox) | {"lifecycle": lifecycle})


@routes.on("DELETE", "/sandboxes/{sandbox_id}")
async def kill(ctx: E2bContext) -> None:
    sandbox_id = ctx.param("sandbox_id")
    before = (await ctx.router.unary(pb.GetSandboxRequest(sandbox_id=sandbox_id))).sandbox
    if before.state == pb.SANDBOX_STATE_DELETED:
        raise E2bError(404, f"Sandbox {sandbox_id} was not found.")
    await ctx.router.unary(pb.DeleteSandboxRequest(sandbox_id=sandbox_id))
