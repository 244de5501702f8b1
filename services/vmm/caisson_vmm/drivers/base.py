"""What the vmm needs of a VMM.

A driver keeps nothing in memory about a VM: it finds all it needs in `jail.folder`, whose files
`caisson_vmm.host.layout` names, so any later vmm can go on with the VM. The caller adds timeouts,
notices the process's exit, and destroys the jail.
"""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Protocol

from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.vmm.v1.storage_pb2 import Platform
from caisson_vmm.host.jail import Jail
from caisson_vmm.images.programs import Progress
from caisson_vmm.model.drive_limits import DriveLimit
from caisson_vmm.store.delta import Patch

MAX_STATE_BYTES = 16 << 20


class DriverError(Exception):
    """The VMM refused a request, or could not be reached."""


@dataclass(frozen=True)
class Saved:
    """A paused VM's state, valid until it resumes."""

    state: bytes
    # Every page of guest memory that has changed since `boot` or `restore`, however often the VM
    # has been saved since.
    changed: list[Patch]


class Driver(Protocol):
    # The VMM's own memory, beyond the guest's.
    overhead_mib: int
    # Whether several drives can draw on one limit.
    groups_drives: bool

    async def platform(self) -> Platform:
        """What new VMs run on. It downloads nothing, and is cheap when repeated."""

    async def prepare(self, progress: Progress, version: str = "") -> Platform:
        """Fetches the VMM for `boot`, or the given version for `restore`, unless it is here."""

    async def boot(self, jail: Jail, shape: Shape) -> None:
        """Starts a VM from KERNEL, INITRD and DRIVES, with memory that is all zero."""

    async def restore(self, jail: Jail, shape: Shape, version: str) -> None:
        """Starts a VM from STATE and DRIVES, mapping MEMORY privately. Returns once it runs."""

    async def pause(self, jail: Jail) -> None:
        """Stops the CPUs, if they run."""

    async def resume(self, jail: Jail) -> None:
        """Starts the CPUs, if they are stopped."""

    async def is_out_of_space(self, jail: Jail) -> bool:
        """Whether the VMM has stopped the CPUs, to repeat a write at the next `resume`."""

    async def save(self, jail: Jail, shape: Shape, keep_free: int) -> Saved:
        """Captures a paused VM, whose drives' files then hold every completed write.

        It fails with ENOSPC rather than write out memory until less than `keep_free` is left.
        """

    async def grow_drive(self, jail: Jail, name: str) -> None:
        """Tells the guest the present size of a drive's file."""

    async def limit_drives(self, jail: Jail, limits: Mapping[str, DriveLimit]) -> None:
        """Replaces these drives' limits, on a VM that runs or is paused."""


async def version_of(program: str | Path, pattern: bytes) -> str:
    """What the pattern's group matches in the output of `--version`."""
    process = await asyncio.create_subprocess_exec(program, "--version", stdout=PIPE)
    if not (found := re.search(pattern, (await process.communicate())[0])):
        raise DriverError(f"{program} does not tell its version")
    return found[1].decode()


def read_state(path: Path) -> bytes:
    """A VMM that a guest has taken over may write a file of any size."""
    with open(path, "rb") as file:
        state = file.read(MAX_STATE_BYTES + 1)
    if len(state) > MAX_STATE_BYTES:
        raise DriverError("the VMM's device state is too large")
    return state
