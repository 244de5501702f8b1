"""Makes served files, keeps the chunks that they are made of, and removes those that nobody has."""

import asyncio
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL

from google.protobuf.message import DecodeError

from caisson_lib.base.files import write_atomically
from caisson_lib.base.tasks import Tasks, gather_all
from caisson_proto.vmm.v1.storage_pb2 import ServedFile, StoredFile
from caisson_vmm.host import served
from caisson_vmm.host.sparse import clone, make_empty, share
from caisson_vmm.model.pages import SEGMENT
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.pieces import chunks_in
from caisson_vmm.store.pins import Pins

log = logging.getLogger(__name__)


@dataclass(eq=False)
class File:
    folder: Path
    record: ServedFile

    def __post_init__(self) -> None:
        # The size of each, by its name.
        self.chunks = chunks_in(self.record.base, self.record.content)
        # The fetcher has seen them all in the cache.
        self.complete = False


def _create(folder: Path, record: ServedFile, data: Path | None, keep_free: int) -> None:
    folder.mkdir(0o700)
    (folder / served.RECORD).write_bytes(record.SerializeToString())
    if not data:
        make_empty(folder / served.DATA, record.content.size)
        (folder / served.DATA).chmod(0o600 if record.writable else 0o444)
    elif record.writable:
        clone(data, folder / served.DATA, keep_free)
    else:
        share(data, folder / served.DATA)
    drive = (served.own_name(), served.DURABLE, served.CHANGED, served.WRITTEN)
    for name in (served.TOUCHED, *(drive if record.writable else ())):
        make_empty(folder / name, 0)
    served.make_link(folder / served.LINK, folder.name)


def _recover_marks(folder: Path) -> None:
    """After the host has booted."""
    if not (own := folder / served.own_name()).exists():
        for earlier in folder.glob(f"{served.OWN_PREFIX}*"):
            earlier.unlink()
        for name in (served.DURABLE, served.CHANGED, served.WRITTEN):
            (folder / name).touch()
        write_atomically(own, (folder / served.DURABLE).read_bytes(), durable=False)


def _is_used(folder: Path) -> bool:
    try:
        return (folder / served.LINK).lstat().st_nlink > 1
    except FileNotFoundError:
        return False


def _empty(folder: Path) -> None:
    """The record stays until its pin has been released."""
    for path in folder.iterdir():
        if path.name != served.RECORD:
            path.unlink()


class ServedFiles:
    def __init__(
        self, state: Path, objects: Objects, pins: Pins, tasks: Tasks, released: Callable[[], None]
    ) -> None:
        """`released` is called when the store may have more garbage."""
        self.pins = pins
        self._root = state / served.SERVED
        self._objects = objects
        self._tasks = tasks
        self._released = released
        self._files: dict[str, File] = {}
        self._removed: list[File] = []
        self._releasing = asyncio.Lock()
        self._root.mkdir(0o700, exist_ok=True)

    def get(self, file_id: str) -> File | None:
        return self._files.get(file_id)

    def at(self, path: Path) -> File | None:
        return self.get(file_id) if (file_id := served.id_of(path)) else None

    def in_folder(self, folder: Path) -> dict[str, File]:
        found = {name: self.at(folder / name) for name in os.listdir(folder)}
        return {name: file for name, file in found.items() if file}

    def load(self, users: Iterable[Path]) -> None:
        """`users` are the folders of machines and bases."""
        for path in (path for user in users for path in user.iterdir()):
            # A copy of the state folder may have lost its hard links.
            folder = served.folder_of(path)
            if folder and folder.is_dir() and not _is_used(folder):
                (folder / served.LINK).unlink(missing_ok=True)
                share(path, folder / served.LINK)
        for folder in self._root.iterdir():
            try:
                record = served.read_record(folder)
            except (FileNotFoundError, DecodeError):
                record = ServedFile()
            if record.format_version > served.FORMAT_VERSION:
                raise SystemExit(f"{folder} is of a newer release of Caisson. Upgrade Caisson.")
            if not record.format_version:
                shutil.rmtree(folder)
                continue
            if record.writable and _is_used(folder):
                _recover_marks(folder)
            self._add(File(folder, record))

    async def serve(self, target: Path, record: ServedFile, data: Path | None = None) -> File:
        """`data` is a plain file with the pages that the record has no piece for.

        Something must keep the record's chunks in the store until `pin` has returned.
        """
        record.format_version, record.has_data = served.FORMAT_VERSION, bool(data)
        record.pin = self.pins.id_of(chunks_in(record.content))
        file = File(self._root / served.new_id(), record)

        def create() -> None:
            try:
                _create(file.folder, record, data, self._objects.keep_free)
                share(file.folder / served.LINK, target)
            except OSError:
                shutil.rmtree(file.folder, ignore_errors=True)
                raise

        await asyncio.to_thread(create)
        self._add(file)
        return file

    async def pin(self, files: Iterable[File]) -> None:
        await gather_all(*(self.pins.write(file.record.pin) for file in files))

    async def copy_drive(self, source: Path, target: Path) -> None:
        """Serves a copy of a plain file, so that its writes are marked."""
        content = StoredFile(size=source.stat().st_size)
        await self.serve(target, ServedFile(content=content, writable=True), source)

    def read_ahead(self, path: Path, runs: Sequence[range]) -> None:
        """Brings these segments into the page cache, in far fewer requests than faults would."""
        dd = f'dd if="$0" of=/dev/null bs={SEGMENT}'
        if script := "; ".join(f"{dd} skip={run.start} count={len(run)}" for run in runs):
            self._tasks.spawn(self._run("/bin/sh", "-c", script, str(path)))

    async def remove_unused(self) -> None:
        """It waits for nothing but this host's disk."""
        unused = [file for file in self._files.values() if not _is_used(file.folder)]
        if not unused:
            return
        for file in unused:
            del self._files[file.folder.name]
            self._objects.cache.release(file.chunks)
        gone = [file.folder.name for file in unused if not file.record.writable]
        for file in unused:
            await asyncio.to_thread(_empty, file.folder)
            if file.record.pin:
                self._removed.append(file)
            else:
                await asyncio.to_thread(shutil.rmtree, file.folder)
        if gone:
            self._tasks.spawn(self._drop_page_caches(gone))

    async def release_pins(self) -> None:
        async with self._releasing:
            while self._removed:
                if await self.pins.release(self._removed[0].record.pin):
                    self._released()
                await asyncio.to_thread(shutil.rmtree, self._removed.pop(0).folder)

    def _add(self, file: File) -> None:
        self._files[file.folder.name] = file
        self._objects.cache.hold(file.chunks)
        self.pins.add(file.record.pin, chunks_in(file.record.content))

    async def _drop_page_caches(self, file_ids: Iterable[str]) -> None:
        """The kernel keeps a file's pages until a lookup fails."""
        paths = [f"{served.MOUNT}/{file_id}" for file_id in file_ids]
        await self._run("/bin/ls", "-d", *paths)

    async def _run(self, *argv: str) -> None:
        """The vmm itself never waits for the pager."""
        process = await asyncio.create_subprocess_exec(
            *argv, cwd=self._root.parent, stdout=DEVNULL, stderr=DEVNULL
        )
        await process.wait()
