"""Keeps sandboxes, whose disks are sparse, from filling the worker's disk between them."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from caisson_vmm import layout
from caisson_vmm.machine import RUNNING, Machine
from caisson_vmm.machines import Machines

# Less growth than this between two checks is ordinary work.
_NOTABLE_BYTES = 8 << 20


def culprit(free: int, reserve: int, growth: Mapping[str, int]) -> str | None:
    """The sandbox to stop, if the disk is nearly full and one is to blame."""
    fastest = max(growth, key=growth.__getitem__, default=None)
    return fastest if fastest and free < reserve and growth[fastest] >= _NOTABLE_BYTES else None


def _allocated(machine: Machine) -> int:
    with suppress(FileNotFoundError):
        return sum((machine.folder / name).stat().st_blocks * 512 for name in layout.WRITABLE)
    return 0


class DiskGuard:
    def __init__(self, machines: Machines, folder: Path, reserve_mib: int) -> None:
        self._machines = machines
        self._folder = folder
        self._reserve = reserve_mib << 20
        self._sizes: dict[str, int] = {}

    async def step(self) -> None:
        sizes = {m.id: _allocated(m) for m in self._machines if m.state == RUNNING}
        growth = {name: size - self._sizes.get(name, size) for name, size in sizes.items()}
        self._sizes = sizes
        name = culprit(shutil.disk_usage(self._folder).free, self._reserve, growth)
        if name and (machine := self._machines.find(name)):
            machine.record.lost_reason = (
                "it was stopped while filling the last of the worker's disk"
            )
            machine.jail.kill()
