"""Boots a template once, writes the files of its base snapshot, and tries them."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from caisson_lib.base.errors import CaissonError
from caisson_proto.guest.v1.agent_pb2 import AddTrustRequest, Trust
from caisson_proto.vmm.v1.machine_pb2 import MachineRef
from caisson_vmm.agent.start_command import start_and_await
from caisson_vmm.host import layout, served
from caisson_vmm.host.sparse import clone
from caisson_vmm.images.disks import format_disk
from caisson_vmm.machines.boot_source import BootSource
from caisson_vmm.machines.machine import Machine, retry_launch
from caisson_vmm.machines.manager import BASE_PREFIX, MachineManager
from caisson_vmm.model import exit_reason
from caisson_vmm.model.errors import BuildError, LaunchError
from caisson_vmm.store.delta import Delta, write_out
from caisson_vmm.store.manifests import IMAGE_PREFIX


async def boot_base(
    machines: MachineManager, source: BootSource, trust: Trust, timeout: float
) -> None:
    """Takes a source that holds only images, and adds its disk, memory and state."""
    await format_disk(source.folder / layout.DISK, source.spec.shape.disk_mib, growable=True)
    try:
        await retry_launch(partial(_boot, machines, source, trust, timeout))
    except LaunchError as error:
        raise BuildError(f"The template did not boot: {error.cause}.") from None
    source.spec.images[layout.BASE_MEMORY] = IMAGE_PREFIX + secrets.token_hex(32)
    try:
        await retry_launch(partial(_restore, machines, source))
    except LaunchError as error:
        raise BuildError(
            f"The template booted, but this worker cannot restore its snapshot: {error.cause}. "
            "Run `caisson doctor --trial` there for a report."
        ) from None


@asynccontextmanager
async def _temporary(machines: MachineManager, source: BootSource) -> AsyncIterator[Machine]:
    ref = MachineRef(sandbox_id=BASE_PREFIX + secrets.token_hex(8))

    async def fill(folder: Path) -> None:
        await asyncio.to_thread(source.copy_to, folder)

    async with (
        machines.lock(ref.sandbox_id),
        machines.starting(ref, source.spec, fill, None) as machine,
    ):
        yield machine
        await machines.destroy(machine)


async def _boot(machines: MachineManager, source: BootSource, trust: Trust, timeout: float) -> None:
    async with _temporary(machines, source) as machine:
        await machine.launch(cold=True)
        try:
            async with asyncio.timeout(timeout):
                await machine.agent.call(AddTrustRequest(trust=trust, env=source.spec.env), timeout)
                # What a first command reads is then in the memory that every sandbox shares.
                await machine.agent.warm_up(for_base=True)
        except (CaissonError, TimeoutError) as error:
            cause = "it did not get ready in time" if isinstance(error, TimeoutError) else error
            cause = str(cause).rstrip(".") + exit_reason.quoted(machine.jail.read_log())
            raise BuildError(f"The template did not boot: {cause}.") from None
        await start_and_await(machine.agent, source.spec, 2 * timeout)
        async with machine.control.stopped(leave_paused=True):
            await asyncio.to_thread(_write, machine.folder, source.folder, *await machine.capture())


async def _restore(machines: MachineManager, source: BootSource) -> None:
    async with _temporary(machines, source) as machine:
        await machine.launch(cold=False)
        with machine.process.launch_errors():
            await machine.process.until_exit(machine.agent.warm_up())


def _write(machine: Path, base: Path, state: bytes, memory: Delta) -> None:
    (base / layout.STATE).write_bytes(state)
    write_out(memory, base / layout.MEMORY)
    (base / layout.BASE_MEMORY).hardlink_to(base / layout.MEMORY)
    (base / layout.DISK).unlink()
    clone(machine / layout.DISK, base / layout.DISK)
    for name in (layout.STATE, layout.MEMORY):
        (base / name).chmod(0o444)
    for path in base.iterdir():
        served.sync(path)
