"""The VM of a build. The new template's disk is one of its spare drives.

Only that guest mounts the disk. To the host it is bytes, to be stored and shown to other guests.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from importlib import resources
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import process_pb2
from caisson_proto.netgw.v1.network_pb2 import TrustFile
from caisson_proto.vmm.v1.machine_pb2 import AttachedVolume, MachineRef
from caisson_vmm.agent.channel.calls import Channel
from caisson_vmm.agent.trust import install_trust
from caisson_vmm.builds import in_guest
from caisson_vmm.builds.log import BuildLog
from caisson_vmm.host import layout
from caisson_vmm.machines.activity import GuestCall
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.model.errors import BuildError
from caisson_vmm.model.idle import CallKind

_METHODS = process_pb2.DESCRIPTOR.services_by_name["ProcessService"].methods_by_name
_FOLDER = "/run/caisson-build"
_ROOT = "/mnt/template"
_CONFINE = ("unshare", "--mount", "--pid", "--kill-child")
_INPUT_BYTES = 512 << 10
# Read once, so that an upgrade under a running vmm cannot mix two releases.
_TOOLS = [
    TrustFile(path=f"{_FOLDER}/tools/{file.name}", content=file.read_bytes())
    for file in resources.files(in_guest).iterdir()
    if file.name.endswith(".py")
]


class BuildVm:
    def __init__(self, machines: MachineManager, ref: MachineRef, log: BuildLog) -> None:
        self._machines = machines
        self._ref = ref
        self._log = log
        self.has_disk = False

    async def attach(self, fill: Callable[[Path], Awaitable[object]]) -> None:
        """`fill` writes the disk into an empty file, which the VMM already has open."""
        async with self._machines.locked(self._ref) as machine:
            drive = machine.folder / layout.VOLUMES[0]
            os.truncate(drive, 0)
            await fill(drive)
            machine.record.spec.volumes.append(AttachedVolume(path=_ROOT))
            await machine.mount_volume(0)
            await install_trust(await machine.agent.channel(), _TOOLS)
        self.has_disk = True

    @asynccontextmanager
    async def disk(self) -> AsyncIterator[Path]:
        """The disk, flushed and still."""
        async with (
            self._machines.locked(self._ref) as machine,
            machine.control.stopped(leave_paused=False),
        ):
            yield machine.folder / layout.VOLUMES[0]

    async def run_job(
        self, job: Mapping[str, object], data: AsyncIterable[bytes] | None = None
    ) -> None:
        """Runs the tools, and raises unless they succeed."""
        async with self._machines.locked(self._ref) as machine:
            channel = await machine.agent.channel()
        command = process_pb2.Command(
            argv=[*(_CONFINE if job["action"] == "run" else ()), "python3", "-Sm", "tools", _ROOT],
            env={**machine.record.spec.env, **machine.record.env},
            cwd=_FOLDER,
            user="root",
            open_stdin=True,
        )
        pid: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        try:
            with machine.activity.during(GuestCall(CallKind.WAIT)):
                async with asyncio.TaskGroup() as group:
                    feeding = group.create_task(_feed(channel, pid, job, data))
                    code = await self._follow(channel, command, pid)
                    # After a success it goes on, since the data's end may yet prove it damaged.
                    if code or not pid.done():
                        feeding.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            last_lines = self._log.end_output()
        if code:
            raise _failure(code, last_lines)

    async def _follow(
        self, channel: Channel, command: process_pb2.Command, pid: asyncio.Future[int]
    ) -> int:
        request = process_pb2.StartProcessRequest(command=command)
        async with aclosing(channel.stream(_METHODS["StartProcess"], request)) as responses:
            async for response in responses:
                event: process_pb2.ProcessEvent = response.event
                if event.HasField("exited"):
                    return event.exited.code
                if event.HasField("started") and not pid.done():
                    pid.set_result(event.started)
                self._log.output(event.stdout + event.stderr)
        raise BuildError("The sandbox did not say how the step ended.")


async def _feed(
    channel: Channel,
    pid: Awaitable[int],
    job: Mapping[str, object],
    data: AsyncIterable[bytes] | None,
) -> None:
    process = await pid

    async def send(content: bytes, close: bool = False) -> None:
        for start in range(0, len(content) or 1, _INPUT_BYTES):
            piece = content[start : start + _INPUT_BYTES]
            request = process_pb2.SendInputRequest(pid=process, data=piece, close=close)
            try:
                await channel.call(_METHODS["SendInput"], request)
            except CaissonError as error:
                # The process has ended, and its own error says more.
                if error.reason not in (Reason.WRONG_STATE, Reason.PROCESS_NOT_FOUND):
                    raise

    await send(json.dumps(job).encode() + b"\n")
    if data:
        async for chunk in data:
            await send(chunk)
    await send(b"", close=True)


def _failure(code: int, last_lines: list[str]) -> BuildError:
    if code == in_guest.FAILED and last_lines and last_lines[-1].startswith(in_guest.PREFIX):
        message = last_lines[-1].removeprefix(in_guest.PREFIX)
    else:
        ending = " Its output ends with:" if last_lines else ""
        message = "\n".join([f"The command ended with status {code}.{ending}", *last_lines[-5:]])
    if "No space left on device" in message:
        message += "\nThe operator can give templates more with `template_disk_mib` under [vmm]."
    return BuildError(message)
