"""Boots a template once, writes the files of its base snapshot, and tries them."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.files import sync_path
from caisson_proto.guest.v1.agent_pb2 import PrimeRequest
from caisson_proto.netgw.v1.network_pb2 import TrustFile
from caisson_proto.vmm.v1.machine_pb2 import MachineRef
from caisson_vmm.agent.start_command import start_and_await
from caisson_vmm.agent.trust import install_trust
from caisson_vmm.host import layout
from caisson_vmm.host.sparse import clone
from caisson_vmm.images import format_disk
from caisson_vmm.machines.boot_source import Origin
from caisson_vmm.machines.launch_retry import LaunchError, retried
from caisson_vmm.machines.machine import Machine
from caisson_vmm.machines.manager import BASE_PREFIX, Machines
from caisson_vmm.model import exit_reason
from caisson_vmm.store.delta import Delta, write_out
from caisson_vmm.store.manifests import IMAGE_PREFIX


async def boot_base(
    machines: Machines, origin: Origin, trust: Iterable[TrustFile], timeout: float
) -> None:
    """Takes an origin that holds only images, and adds its disk, memory and state."""
    await format_disk(origin.folder / layout.DISK, origin.blueprint.shape.disk_mib)
    try:
        await retried(partial(_boot, machines, origin, trust, timeout))
    except LaunchError as error:
        raise _failed(f"The template did not boot: {error.cause}.") from None
    origin.blueprint.images[layout.BASE_MEMORY] = IMAGE_PREFIX + secrets.token_hex(32)
    try:
        await retried(partial(_restore, machines, origin))
    except LaunchError as error:
        raise _failed(
            f"The template booted, but this worker cannot restore its snapshot: {error.cause}. "
            "Run `caisson doctor --trial` there for a report."
        ) from None


def _failed(message: str) -> CaissonError:
    return CaissonError(Reason.TEMPLATE_BUILD_FAILED, message)


@asynccontextmanager
async def _temporary(machines: Machines, origin: Origin) -> AsyncIterator[Machine]:
    ref = MachineRef(sandbox_id=BASE_PREFIX + secrets.token_hex(8))
    async with (
        machines.lock(ref.sandbox_id),
        machines.starting(ref, origin.blueprint, origin.copy_to, None) as machine,
    ):
        yield machine
        await machines.destroy(machine)


async def _boot(
    machines: Machines, origin: Origin, trust: Iterable[TrustFile], timeout: float
) -> None:
    async with _temporary(machines, origin) as machine:
        await machine.launch(cold=True)
        try:
            async with asyncio.timeout(timeout):
                await install_trust(await machine.agent.channel(), trust)
                # What a first command reads is then in the memory that every sandbox shares.
                await machine.agent.ask(PrimeRequest(for_base=True))
        except (CaissonError, TimeoutError) as error:
            cause = "it did not get ready in time" if isinstance(error, TimeoutError) else error
            cause = str(cause).rstrip(".") + exit_reason.quoted(machine.jail.read_log())
            raise _failed(f"The template did not boot: {cause}.") from None
        await start_and_await(machine.agent, origin.blueprint, 2 * timeout)
        async with machine.stopped(hold=True):
            await asyncio.to_thread(_write, machine.folder, origin.folder, *await machine.capture())


async def _restore(machines: Machines, origin: Origin) -> None:
    async with _temporary(machines, origin) as machine:
        await machine.launch(cold=False, prime=True)


def _write(machine: Path, base: Path, state: bytes, memory: Delta) -> None:
    (base / layout.STATE).write_bytes(state)
    write_out(memory, base / layout.MEMORY)
    (base / layout.BASE_MEMORY).hardlink_to(base / layout.MEMORY)
    (base / layout.DISK).unlink()
    clone(machine / layout.DISK, base / layout.DISK)
    for name in (layout.STATE, layout.MEMORY):
        (base / name).chmod(0o444)
    for path in base.iterdir():
        sync_path(path)
