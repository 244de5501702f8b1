"""Grows a running machine's disk: first its drive, then the guest's file system on that.

A drive is never made smaller again, since the guest may have used the space, whatever it says.
Callers hold the machine's lock.
"""

import asyncio
import os
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_proto.guest.v1.agent_pb2 import GrowDiskRequest
from caisson_vmm.host import layout, served
from caisson_vmm.machines.control import LOST, RUNNING, STARTING
from caisson_vmm.machines.machine import Machine

_GROW_SECONDS = 300
# These say nothing about the disk.
_NO_ANSWER = (Reason.GUEST_FAULT, Reason.SANDBOX_LOST, Reason.UNAVAILABLE, Reason.DISK_FULL)


class CannotGrowError(CaissonError):
    """The guest refused. Its files can still be copied to a new disk."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            Reason.WRONG_STATE,
            f"The disk cannot grow while the sandbox runs: {cause}. "
            "Pass `--cold`: files stay, and processes end.",
        )


async def grow(machine: Machine, disk_mib: int) -> str:
    """Can be repeated. After a refusal, the machine is lost or its disk is as it was.

    Gives why the file system does not fill the larger drive, if it does not.
    """
    shape = machine.record.spec.shape
    if shape.disk_mib < disk_mib:
        await _wake(machine)
        machine.process.require_store()
        # This changes nothing, and fails if growing would.
        await _fill_drive(machine)
        before, shape.disk_mib = shape.disk_mib, disk_mib
        try:
            await asyncio.to_thread(machine.write_record, durable=True)
        except OSError:
            shape.disk_mib = before
            raise
        await failpoint("vmm.grow.recorded")
    try:
        await _wake(machine)
        await extend(machine)
    except (CaissonError, OSError) as error:
        if machine.state == LOST:
            raise machine.process.lost_error() from None
        if isinstance(error, CaissonError) and error.reason == Reason.UNAVAILABLE:
            raise
        return str(error)
    return ""


async def _wake(machine: Machine) -> None:
    machine.activity.touch()
    if machine.state != RUNNING:
        await machine.control.unpause()


async def extend(machine: Machine) -> None:
    """To the size on record."""
    size = machine.record.spec.shape.disk_mib << 20
    await asyncio.to_thread(_lengthen, served.backing(machine.folder / layout.DISK), size)
    await machine.process.request(machine.process.driver.grow_drive(machine.jail, layout.DISK))
    if machine.state != STARTING:
        await failpoint("vmm.grow.extended")
    await _fill_drive(machine, _GROW_SECONDS)


def _lengthen(drive: Path, size: int) -> None:
    with open(drive, "r+b", 0) as file:
        if os.fstat(file.fileno()).st_size < size:
            file.truncate(size)
        # After a power cut, a file system that is larger than its drive would not mount.
        os.fsync(file.fileno())


async def _fill_drive(machine: Machine, seconds: float | None = None) -> None:
    size = served.backing(machine.folder / layout.DISK).stat().st_size
    try:
        await machine.agent.call(GrowDiskRequest(size_bytes=size), seconds)
    except CaissonError as error:
        if error.reason in _NO_ANSWER:
            raise
        lacks_call = error.reason == Reason.WRONG_STATE
        cause = "an earlier release booted it" if lacks_call else error.message[:200].rstrip(".")
        raise CannotGrowError(cause) from None
