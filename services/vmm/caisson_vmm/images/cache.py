"""Built files, found by the recipe that made them and named by their content.

    v1/NAME/KEY.recipe -> DIGEST.image     its time of change is the time of its last use
    v1/NAME/DIGEST.image
    v1/NAME/lock                           held by whoever changes the folder
    v1/NAME/work-*/                        a build under way, or one that was killed

The link is made last, so a reader needs no lock and never finds half a file.
"""

import asyncio
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from caisson_lib.base.files import sync_path
from caisson_vmm.images.programs import Progress
from caisson_vmm.model.eviction import stale_recipes

LAYOUT = "v1"


@dataclass(frozen=True)
class Image:
    """A file that never changes, and the SHA-256 of its content in hex."""

    path: Path
    digest: str


@dataclass(frozen=True)
class Recipe:
    name: str
    # Finishes the phrase "Building ...".
    title: str
    # Everything that the result depends on, as JSON values.
    inputs: object
    # Is given an empty folder to work in, and returns the file that it made there.
    make: Callable[[Path, Progress], Awaitable[Path]]

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.inputs, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@asynccontextmanager
async def locked(folder: Path, on_wait: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
    """Holds a folder against other tasks and processes. Death releases it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as file:
        waited = False
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if not waited:
                on_wait()
                waited = True
            await asyncio.sleep(0.2)
        yield


class Cache:
    def __init__(self, path: Path) -> None:
        self.root = path.absolute() / LAYOUT

    def find(self, recipe: Recipe) -> Image | None:
        link = self._link(recipe)
        try:
            path = link.parent / link.readlink()
            path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        with suppress(OSError):  # A filled cache may be read-only.
            os.utime(link, follow_symlinks=False)
        return Image(path, path.stem)

    async def obtain(self, recipe: Recipe, progress: Progress) -> Image:
        if image := self.find(recipe):
            return image
        folder = self.root / recipe.name
        async with locked(folder, lambda: progress(f"Waiting for a build of {recipe.title}")):
            if image := self.find(recipe):
                return image
            progress(f"Building {recipe.title}")
            await asyncio.to_thread(_evict, folder)
            work = Path(tempfile.mkdtemp(dir=folder, prefix="work-"))
            try:
                made = await recipe.make(work, progress)
                digest = await asyncio.to_thread(_seal, made)
                return self._publish(recipe, made, digest)
            finally:
                await asyncio.to_thread(shutil.rmtree, work, ignore_errors=True)

    def _link(self, recipe: Recipe) -> Path:
        return self.root / recipe.name / f"{recipe.key}.recipe"

    def _publish(self, recipe: Recipe, made: Path, digest: str) -> Image:
        link = self._link(recipe)
        path = made.replace(link.with_name(f"{digest}.image"))
        link.unlink(missing_ok=True)
        link.symlink_to(path.name)
        return Image(path, digest)


def _seal(path: Path) -> str:
    path.chmod(0o444)
    sync_path(path)
    return file_digest(path)


def _evict(folder: Path) -> None:
    for work in folder.glob("work-*"):
        shutil.rmtree(work, ignore_errors=True)
    last_used = {link.name: link.lstat().st_mtime for link in folder.glob("*.recipe")}
    for name in stale_recipes(last_used, time.time()):
        (folder / name).unlink()
    wanted = {link.readlink().name for link in folder.glob("*.recipe")}
    for image in folder.glob("*.image"):
        if image.name not in wanted:
            image.unlink()
