"""What the vmm needs of a VMM.

A driver keeps nothing in memory about a VM: it finds all it needs in `jail.folder`, whose files
`caisson_vmm.host.layout` names, so any later vmm can go on with the VM. The caller adds timeouts,
notices the process's exit, and destroys the jail.
"""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from caisson_lib.model.platforms import version_numbers
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.vmm.v1.storage_pb2 import Platform
from caisson_vmm.host.jail import Jail
from caisson_vmm.images import Progress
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


def read_state(path: Path) -> bytes:
    """A VMM that a guest has taken over may write a file of any size."""
    with open(path, "rb") as file:
        state = file.read(MAX_STATE_BYTES + 1)
    if len(state) > MAX_STATE_BYTES:
        raise DriverError("the VMM's device state is too large")
    return state


def host_kernel() -> str:
    """Without the patch level, which adds nothing to what KVM offers a guest."""
    return "{}.{}".format(*version_numbers(os.uname().release))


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
