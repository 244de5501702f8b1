"""Stores a machine's files as changes to their last saves. Methods block."""

import math
import tempfile
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from caisson_proto.vmm.v1.storage_pb2 import StoredFile
from caisson_vmm.host import layout
from caisson_vmm.machines.machine import Machine
from caisson_vmm.model.pages import Pages, union, without
from caisson_vmm.serving import drives
from caisson_vmm.store.delta import Delta, PageHashes
from caisson_vmm.store.keys import Key
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.pieces import chunks_in
from caisson_vmm.store.pins import Pins
from caisson_vmm.store.writer import ObjectWriter

# More than this is stored while the guest still runs.
_BYTES_WHILE_STOPPED = 32 << 20


@dataclass(frozen=True)
class SavedFile:
    stored: StoredFile
    # The object that it is in.
    object_id: str = ""
    # As that object's writer gave it.
    seen_at: float = -math.inf
    # Of memory: the pages that were the VM's own, and what they held.
    pages: Pages = field(default_factory=dict)
    hashes: PageHashes | None = None


class Changes:
    """Of one save. It takes over the last saves of its files, so a failure leaves none of them."""

    def __init__(
        self,
        machine: Machine,
        writer: ObjectWriter,
        keys: Mapping[str, Key],
        saved: MutableMapping[str, SavedFile],
        runs_on: bool,
    ) -> None:
        """`keys` has each file that is to be stored."""
        self._machine = machine
        self._writer = writer
        self._keys = keys
        self._saved = saved
        self._runs_on = runs_on
        self._files = {name: saved.pop(name) for name in keys if name in saved}

    def check_parents(self, objects: Objects, pins: Pins) -> None:
        """A parent is of use while its object, or a pin of a VM that started from it, exists.

        If the VM is not to run on, its chunks are still looked for one by one: this may be the last
        chance to store a lost one again.
        """
        found: dict[str, bool] = {"": False}

        def exists(object_id: str) -> bool:
            if object_id not in found:
                found[object_id] = objects.exists(object_id)
            return found[object_id]

        for name in self._keys:
            last = self._files.get(name)
            if last and not (exists(last.object_id) or exists(pins.id_of(chunks_in(last.stored)))):
                del self._files[name]
                last = None
            if not self._runs_on:
                continue
            if (file := self._machine.files.get(name)) and file.record.pin:
                if not exists(file.record.pin):
                    continue  # The last save trusted that pin, and so has not seen its chunks.
                self._writer.trust_pinned(chunks_in(file.record.content))
            if last:
                self._writer.trust_seen(chunks_in(last.stored), last.seen_at)

    def put_early(self) -> None:
        """Stores what it can of drives with many changes, so that the stop is short."""
        for name in self._keys.keys() & layout.WRITABLE & self._machine.files.keys():
            drive = self._machine.folder / name
            size = drives.changed_bytes if name in self._files else drives.allocated_bytes
            if size(drive) > _BYTES_WHILE_STOPPED:
                self._put_drive(name, running=True)

    def put_drives(self) -> None:
        for name in self._keys.keys() & layout.WRITABLE:
            self._put_drive(name, running=False)

    def put_memory(self, memory: Delta) -> None:
        """`memory` has every page that has changed since the VM started, and is not released."""
        pages = union(*(patch.pages for patch in memory.patches))
        if (last := self._files.get(layout.MEMORY)) and last.hashes:
            # These are free, so the base's will do. One may come back with what it held before.
            released = without(last.pages, pages)
            last.hashes.forget(released)
            memory = replace(memory, parent=last.stored, cleared=released, hashes=last.hashes)
        else:
            memory = replace(memory, hashes=PageHashes())
        stored = self._writer.put_file(memory, self._keys[layout.MEMORY], self._runs_on)
        self._files[layout.MEMORY] = SavedFile(stored, pages=pages, hashes=memory.hashes)

    def put_state(self, state: bytes, scratch: Path) -> None:
        with tempfile.NamedTemporaryFile(dir=scratch) as file:
            (path := Path(file.name)).write_bytes(state)
            key = self._keys[layout.STATE]
            stored = self._writer.put_file(Delta.of_file(path), key, self._runs_on)
        self._files[layout.STATE] = SavedFile(stored)

    def stored(self, names: Iterable[str]) -> dict[str, StoredFile]:
        return {name: self._files[name].stored for name in names}

    def note_committed(self, object_id: str, files: Mapping[str, StoredFile]) -> None:
        for name in files.keys() & self._files.keys():
            self._saved[name] = replace(
                self._files[name],
                stored=files[name],
                object_id=object_id,
                seen_at=self._writer.seen_at,
            )

    def _put_drive(self, name: str, running: bool) -> None:
        parent = last.stored if (last := self._files.get(name)) else None
        delta = drives.take_changes(self._machine.folder / name, parent, running)
        # A stopped VM waits only for this worker's disk, and not for the bucket.
        defer_upload = self._runs_on and not running
        self._files[name] = SavedFile(self._writer.put_file(delta, self._keys[name], defer_upload))
