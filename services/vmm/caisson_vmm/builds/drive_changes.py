"""What a guest has changed on one of a build's drives. All of this blocks."""

import os
from pathlib import Path

from caisson_proto.vmm.v1.storage_pb2 import StoredFile
from caisson_vmm.model.ext4 import without_free
from caisson_vmm.model.pages import PAGE, without
from caisson_vmm.store.delta import Delta, PageHashes, Patch, data_pages
from caisson_vmm.store.parallel import in_parallel
from caisson_vmm.store.pieces import pages_of


class DriveChanges:
    def __init__(self, path: Path, parent: StoredFile | None = None) -> None:
        """The drive holds `parent` now."""
        self._path = path
        self._parent = parent or StoredFile()
        self._pages = pages_of(self._parent.segments)
        self._hashes = PageHashes()
        known = Delta(self._parent.size, [Patch(path, self._pages)], hashes=self._hashes)
        in_parallel(lambda index: known.read(index).changed, known.segments())

    def delta(self) -> Delta:
        """Of a drive that is flushed and still. Free blocks, and so deleted files, become zeros."""
        with open(self._path, "rb", 0) as file:
            size = os.fstat(file.fileno()).st_size

            def read(block: int) -> bytes:
                return os.pread(file.fileno(), PAGE, block * PAGE)

            used = without_free(data_pages(self._path), read, size // PAGE)
        return Delta(
            size,
            [Patch(self._path, used)],
            parent=self._parent,
            cleared=without(self._pages, used),
            hashes=self._hashes.copy(),
        )
