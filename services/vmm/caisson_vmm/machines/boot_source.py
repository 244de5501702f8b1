"""A folder of files that machines start from: a base snapshot, or a stored one."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, StoredFile
from caisson_vmm.host import layout
from caisson_vmm.host.sparse import clone, make_empty, share


@dataclass(frozen=True)
class BootSource:
    folder: Path
    spec: MachineSpec
    # A snapshot's drives, by name. A base has its disk in its folder.
    drives: Mapping[str, StoredFile] = field(default_factory=dict)
    # Its memory was saved under another kernel than this host's.
    kernel_changed: bool = False

    @property
    def cold(self) -> bool:
        """It has disks but no memory, so it must be booted."""
        return not (self.folder / layout.STATE).exists()

    def copy_to(self, folder: Path, keep_free: int = 0) -> None:
        """Gives a machine the files that it lacks, which stay whatever becomes of the source."""
        for name in [*self.spec.images, *([] if self.cold else [layout.MEMORY, layout.STATE])]:
            share(self.folder / name, folder / name)
        for name in layout.WRITABLE:
            if os.path.lexists(folder / name):
                continue
            if (self.folder / name).exists():
                clone(self.folder / name, folder / name, keep_free)
            else:
                make_empty(folder / name, layout.EMPTY_VOLUME_BYTES)


def share_image(holders: Iterable[BootSource], image_id: str, target: Path) -> bool:
    """Links an image from a folder that has it already, if there is one, which spares a copy."""
    for holder in holders:
        if holder.spec.images.get(target.name) == image_id:
            with suppress(FileNotFoundError):  # The holder has just been removed.
                share(holder.folder / target.name, target)
                return True
    return False
