"""The VM of a build. The new template's disk, and others that it reads, are its spare drives.

Only that guest mounts them. To the host they are bytes, to be stored and shown to other guests.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from importlib import resources
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import file_pb2, process_pb2
from caisson_proto.vmm.v1.machine_pb2 import AttachedVolume, MachineRef
from caisson_vmm.agent.channel.calls import Channel
from caisson_vmm.builds import in_guest
from caisson_vmm.builds.log import BuildLog
from caisson_vmm.host import layout
from caisson_vmm.machines.activity import GuestCall
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.model.errors import BuildError
from caisson_vmm.model.idle import CallKind

_METHODS = process_pb2.DESCRIPTOR.services_by_name["ProcessService"].methods_by_name
_FILES = file_pb2.DESCRIPTOR.services_by_name["FileService"].methods_by_name
_FOLDER = "/run/caisson-build"
_PYTHON = ("python3", "-Sm")
_WAS_OUT_OF_MEMORY = ("grep", "-q", "^oom_kill [1-9]", "/proc/vmstat")
_MAX_STDOUT_BYTES = 16 << 20
_CONFINE = ("unshare", "--mount", "--pid", "--kill-child")
_INPUT_BYTES = 512 << 10
# Read once, so that an upgrade under a running vmm cannot mix two releases.
_TOOLS = {
    f"{_FOLDER}/tools/{file.name}": file.read_bytes()
    for file in resources.files(in_guest).iterdir()
    if file.name.endswith(".py")
}


class BuildVm:
    def __init__(self, machines: MachineManager, ref: MachineRef, log: BuildLog) -> None:
        self._machines = machines
        self._ref = ref
        self._log = log
        # By the path that each is mounted at.
        self._slots: dict[str, int] = {}
        self._mounted: set[str] = set()

    def has(self, path: str) -> bool:
        return path in self._mounted

    async def attach(
        self, path: str, fill: Callable[[Path], Awaitable[object]], read_only: bool = False
    ) -> None:
        """`fill` writes the disk into an empty file, which the VMM already has open."""
        if self.has(path):
            if await self._status("umount", path):
                raise BuildError(f"The sandbox did not let go of {path}.")
            self._mounted.remove(path)
        async with self._machines.locked(self._ref) as machine:
            if not self._slots:
                await _install_tools(await machine.agent.channel())
            slot = self._slots.setdefault(path, len(self._slots))
            drive = machine.folder / layout.VOLUMES[slot]
            before = drive.stat().st_size
            os.truncate(drive, 0)
            await fill(drive)
            os.truncate(drive, max(before, drive.stat().st_size))  # A drive only grows.
            if slot == len(volumes := machine.record.spec.volumes):
                volumes.append(AttachedVolume(path=path))
            volumes[slot].read_only = read_only
            await machine.mount_volume(slot)
        self._mounted.add(path)

    @asynccontextmanager
    async def drive(self, path: str) -> AsyncIterator[Path]:
        """The disk that is mounted there, flushed and still."""
        # Here it may take as long as it needs, which the flush of a stop may not.
        failed = await self._status("sync", "--file-system", path)
        async with (
            self._machines.locked(self._ref) as machine,
            machine.control.stopped(leave_paused=False),
        ):
            if failed or not machine.control.flushed:
                raise BuildError("The sandbox did not finish writing its disk. Build again.")
            yield machine.folder / layout.VOLUMES[self._slots[path]]

    async def secret_names(self) -> list[str]:
        """A build's sandbox has no variables of its own but the placeholders."""
        async with self._machines.locked(self._ref) as machine:
            return sorted(machine.record.env)

    async def run_job(
        self, job: Mapping[str, object], data: AsyncIterable[bytes] | None = None
    ) -> None:
        """Has one step done to the new disk, and raises unless it succeeds."""
        confine = _CONFINE if job["action"] == "run" else ()
        await self._run([*confine, *_PYTHON, "tools", in_guest.TEMPLATE], job, data, None)

    async def run_tool(
        self,
        name: str,
        job: Mapping[str, object] | None = None,
        data: AsyncIterable[bytes] | None = None,
        stdout: asyncio.StreamReader | None = None,
    ) -> None:
        """What it writes to a given `stdout` stays out of the log."""
        await self._run([*_PYTHON, f"tools.{name}"], job or {}, data, stdout)

    async def explained(self, message: str) -> BuildError:
        """Adds what the sandbox has run out of."""
        if "no space left on device" in message.lower():
            message += (
                "\nThe operator can give templates more with `template_disk_mib` under [vmm]."
            )
        if not await self._status(*_WAS_OUT_OF_MEMORY):
            async with self._machines.locked(self._ref) as machine:
                memory = machine.record.spec.shape.memory_mib
            message += (
                f"\nThe build ran out of its {memory} MiB of memory. Give the template more with "
                "--memory, or have the operator raise `build_memory_mib` under [scheduler]."
            )
        return BuildError(message)

    async def _run(
        self,
        argv: Sequence[str],
        job: Mapping[str, object],
        data: AsyncIterable[bytes] | None,
        stdout: asyncio.StreamReader | None,
    ) -> None:
        async with self._machines.locked(self._ref) as machine:
            channel = await machine.agent.channel()
        command = process_pb2.Command(
            argv=argv,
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
                    code = await self._follow(channel, command, pid, stdout)
                    if stdout:
                        stdout.feed_eof()
                    # After a success it goes on, since the data's end may yet prove it damaged.
                    if code or not pid.done():
                        feeding.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            last_lines = self._log.end_output()
        if code:
            raise await self.explained(_failure(code, last_lines))

    async def _status(self, *argv: str) -> int:
        async with self._machines.locked(self._ref) as machine:
            channel = await machine.agent.channel()
        command = process_pb2.Command(argv=argv, user="root")
        return await self._follow(channel, command, asyncio.Future(), None)

    async def _follow(
        self,
        channel: Channel,
        command: process_pb2.Command,
        pid: asyncio.Future[int],
        stdout: asyncio.StreamReader | None,
    ) -> int:
        request, left = process_pb2.StartProcessRequest(command=command), _MAX_STDOUT_BYTES
        async with aclosing(channel.stream(_METHODS["StartProcess"], request)) as responses:
            async for response in responses:
                event: process_pb2.ProcessEvent = response.event
                if event.HasField("exited"):
                    return event.exited.code
                if event.HasField("started") and not pid.done():
                    pid.set_result(event.started)
                self._log.output(event.stderr if stdout else event.stdout + event.stderr)
                if stdout:
                    if (left := left - len(event.stdout)) < 0:
                        raise BuildError("The sandbox has asked the host for too much.")
                    stdout.feed_data(event.stdout)
        raise BuildError("The sandbox did not say how the step ended.")


async def _install_tools(channel: Channel) -> None:
    async def whole(content: bytes) -> AsyncIterator[file_pb2.WriteFileRequest]:
        yield file_pb2.WriteFileRequest(data=content, last=True)

    for path, content in _TOOLS.items():
        first = file_pb2.WriteFileRequest(path=path, user="root")
        await channel.upload(_FILES["WriteFile"], first, whole(content))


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


def _failure(code: int, last_lines: list[str]) -> str:
    if code == in_guest.FAILED and last_lines and last_lines[-1].startswith(in_guest.PREFIX):
        return last_lines[-1].removeprefix(in_guest.PREFIX)
    return in_guest.command_failure(code, last_lines[-5:])
