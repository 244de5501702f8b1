"""What the vmm needs of a VMM.

A driver keeps nothing in memory about a VM: it finds all it needs in `jail.folder`, whose files
`caisson_vmm.layout` names, so any later vmm can go on with the VM. The caller adds timeouts,
notices the process's exit, and destroys the jail.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.vmm.v1.storage_pb2 import Platform
from caisson_vmm.images import Progress
from caisson_vmm.jail import Jail

MAX_STATE_BYTES = 16 << 20


class DriverError(Exception):
    """The VMM refused a request, or could not be reached."""


@dataclass(frozen=True)
class Saved:
    """A paused VM's state, valid until it resumes."""

    state: bytes
    # Guest memory can be read from this file, where it begins at `origin`...
    memory: Path
    origin: int
    # ...within these page-aligned (start, end) ranges of guest memory. They cover every page that
    # has changed since `boot` or `restore`, however often it has been saved since.
    changed: list[tuple[int, int]]


class Driver(Protocol):
    # The VMM's own memory, beyond the guest's.
    overhead_mib: int

    async def prepare(self, progress: Progress) -> Platform:
        """Finds or fetches the VMM. Called before `boot` and `restore`, and cheap when repeated."""

    async def boot(self, jail: Jail, shape: Shape) -> None:
        """Starts a VM from KERNEL, INITRD and DRIVES, with memory that is all zero."""

    async def restore(self, jail: Jail, shape: Shape) -> None:
        """Starts a VM from STATE and DRIVES, mapping MEMORY privately. Returns once it runs."""

    async def pause(self, jail: Jail) -> None:
        """Stops the CPUs, if they run."""

    async def resume(self, jail: Jail) -> None:
        """Starts the CPUs, if they are stopped."""

    async def save(self, jail: Jail, shape: Shape, keep_free: int) -> Saved:
        """Captures a paused VM, whose drives' files then hold every completed write.

        It fails with ENOSPC rather than write out memory until less than `keep_free` is left.
        """

    async def grow_drive(self, jail: Jail, name: str) -> None:
        """Tells the guest the present size of a drive's file."""


def read_state(path: Path) -> bytes:
    """A VMM that a guest has taken over may write a file of any size."""
    with open(path, "rb") as file:
        state = file.read(MAX_STATE_BYTES + 1)
    if len(state) > MAX_STATE_BYTES:
        raise DriverError("the VMM's device state is too large")
    return state


def host_cpu() -> dict[str, str]:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}


def host_cpu_name() -> str:
    """Differs between CPUs that cannot stand in for each other under a running guest."""
    cpu = host_cpu()
    model = f"{cpu['vendor_id']} family {cpu['cpu family']} model {cpu['model']}"
    # Linux's own flags come and go with kernel updates; these are the ones that programs pick by.
    prefixes = ("sse", "ssse", "avx", "amx", "bmi", "fma", "aes", "sha", "xsave", "pku")
    features = sorted(flag for flag in cpu["flags"].split() if flag.startswith(prefixes))
    return f"{model} features {hashlib.sha256(' '.join(features).encode()).hexdigest()[:8]}"
