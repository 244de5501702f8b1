"""Creating, finding and ending sandboxes."""

from pydantic import Field
from starlette.responses import JSONResponse, Response

from caisson_api.core.tokens import Purpose
from caisson_api.e2b.errors import E2bError, unsupported
from caisson_api.e2b.routing import Call, Fields, Routes
from caisson_proto.api.v1 import sandbox_pb2 as pb
from caisson_proto.api.v1.policy_pb2 import Policy, Rule

ENVD_VERSION = "0.6.4"

routes = Routes()


class Create(Fields):
    templateID: str = "base"
    timeout: int = Field(300, ge=1, lt=2**31)
    metadata: dict[str, str] = Field(default_factory=dict)
    envVars: dict[str, str] = Field(default_factory=dict)
    allow_internet_access: bool = True
    secure: bool = True
    autoPause: bool = False
    autoResume: dict[str, bool] = Field(default_factory=dict)


async def _handle(call: Call, sandbox: pb.Sandbox) -> dict[str, str]:
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.template,
        "clientID": "caisson",
        "envdVersion": ENVD_VERSION,
        "envdAccessToken": await call.relay.tokens.mint(Purpose.ACCESS, sandbox.id),
        "trafficAccessToken": await call.relay.tokens.mint(Purpose.TRAFFIC, sandbox.id),
    }


async def _existing(call: Call) -> pb.Sandbox:
    request = pb.GetSandboxRequest(sandbox_id=call.param("sandbox_id"))
    sandbox: pb.Sandbox = (await call.relay.ask(request)).sandbox
    if sandbox.state == pb.SANDBOX_STATE_DELETED:
        raise E2bError(404, f"Sandbox {sandbox.id} was not found.")
    return sandbox


@routes.on("POST", "/sandboxes", "/v2/sandboxes")
async def create(call: Call) -> Response:
    asked = await call.body(Create)
    if asked.autoPause or any(asked.autoResume.values()):
        raise unsupported("autoPause or autoResume")
    request = pb.CreateSandboxRequest(
        template=asked.templateID,
        env=asked.envVars,
        labels=asked.metadata,
        policy=Policy(allow=[Rule(host="*")] * asked.allow_internet_access),
        timers=pb.Timers(lifetime_seconds=asked.timeout),
    )
    return JSONResponse(await _handle(call, (await call.relay.ask(request)).sandbox), 201)


@routes.on("POST", "/sandboxes/{sandbox_id}/connect", "/v2/sandboxes/{sandbox_id}/connect")
async def connect(call: Call) -> Response:
    sandbox = await _existing(call)
    await call.relay.ask(pb.ResumeSandboxRequest(sandbox_id=sandbox.id))
    status = 200 if sandbox.state == pb.SANDBOX_STATE_RUNNING else 201
    return JSONResponse(await _handle(call, sandbox), status)


@routes.on("DELETE", "/sandboxes/{sandbox_id}")
async def kill(call: Call) -> Response:
    await call.relay.ask(pb.DeleteSandboxRequest(sandbox_id=(await _existing(call)).id))
    return Response(status_code=204)
