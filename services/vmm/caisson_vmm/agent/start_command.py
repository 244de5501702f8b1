"""Runs a template's start command, and waits for its readiness check."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError
from caisson_proto.api.v1 import process_pb2
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec
from caisson_vmm.agent.client import AgentClient
from caisson_vmm.model.errors import BuildError

_METHODS = process_pb2.DESCRIPTOR.services_by_name["ProcessService"].methods_by_name
_START_SECONDS = 60
_CHECK_PAUSE_SECONDS = 0.5
_QUOTED_BYTES = 500


@dataclass
class _Run:
    """The end of a process's output, and its exit code once it has one."""

    tail: bytes = b""
    code: int | None = None

    async def follow(
        self,
        agent: AgentClient,
        request: process_pb2.StartProcessRequest | process_pb2.AttachProcessRequest,
    ) -> None:
        method = _METHODS[request.DESCRIPTOR.name.removesuffix("Request")]
        async with aclosing((await agent.channel()).stream(method, request)) as responses:
            async for response in responses:
                event = response.event
                self.tail = (self.tail + event.stdout + event.stderr)[-_QUOTED_BYTES:]
                if event.HasField("exited"):
                    self.code = event.exited.code

    @property
    def text(self) -> str:
        text = self.tail.decode(errors="replace").strip()
        return "".join(each if each.isprintable() or each == "\n" else "?" for each in text)

    def quote(self, name: str) -> str:
        return f"\nThe output of {name} ends with:\n{self.text}" if self.text else ""


async def run_to_end(agent: AgentClient, command: process_pb2.Command) -> tuple[int | None, str]:
    """Gives its exit code, and the end of its output."""
    run = _Run()
    await run.follow(agent, process_pb2.StartProcessRequest(command=command))
    return run.code, run.text


def _request(command: process_pb2.Command, spec: MachineSpec) -> process_pb2.StartProcessRequest:
    request = process_pb2.StartProcessRequest(command=command)
    request.command.env.update({**spec.env, **command.env})
    return request


async def start_command(agent: AgentClient, spec: MachineSpec) -> int:
    """Gives its pid, or zero if the template has none."""
    if not spec.startup.HasField("start"):
        return 0
    request = _request(spec.startup.start, spec)
    request.detach = True
    async with asyncio.timeout(_START_SECONDS):
        # A detached start has one response, as a unary call does.
        response = await (await agent.channel()).call(_METHODS["StartProcess"], request)
    pid: int = response.event.started
    return pid


async def start_and_await(agent: AgentClient, spec: MachineSpec, seconds: float) -> None:
    """Fails early if the start command does."""
    start, check = _Run(), _Run()
    following = None
    try:
        async with asyncio.timeout(seconds):
            if pid := await start_command(agent, spec):
                attach = process_pb2.AttachProcessRequest(pid=pid)
                following = asyncio.create_task(start.follow(agent, attach))
            while spec.startup.HasField("ready") and not start.code:
                check.tail = b""
                await check.follow(agent, _request(spec.startup.ready, spec))
                if check.code == 0:
                    break
                await asyncio.sleep(_CHECK_PAUSE_SECONDS)
        if not start.code:
            return
        cause = f"its start command ended with status {start.code}."
    except TimeoutError:
        cause = f"its readiness check did not pass in {seconds:.0f} s."
    except CaissonError as error:
        cause = error.message
    finally:
        if following:
            following.cancel()
            with suppress(asyncio.CancelledError, CaissonError):
                await following
    raise BuildError(
        f"The template did not get ready: {cause}"
        + start.quote("the start command")
        + check.quote("the readiness check")
    )
