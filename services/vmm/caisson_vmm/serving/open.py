"""Starts the pager, and all that it needs of the vmm."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_lib.settings import Settings
from caisson_vmm.serving.fetcher import Fetcher
from caisson_vmm.serving.files import ServedFiles
from caisson_vmm.serving.process import Pager
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.pins import Pins

_CLEAN_UP_SECONDS = 3


class Serving(NamedTuple):
    pager: Pager
    files: ServedFiles
    fetcher: Fetcher


@asynccontextmanager
async def open_serving(
    settings: Settings, objects: Objects, released: Callable[[], None]
) -> AsyncIterator[Serving]:
    """`released` is called when the store may have more garbage.

    The pager outlasts the block, unless `may_stop` has been set.
    """
    state = settings.home.state("vmm")
    try:
        pager = Pager(settings.home, objects.cache.root, settings.vmm.disk_dirty_mib << 20)
    except OSError as error:
        raise SystemExit(
            f"The vmm cannot use FUSE: {error}. `caisson doctor` says what this host lacks."
        ) from None
    async with AsyncExitStack() as stack:
        stack.push_async_callback(pager.close)
        tasks = await stack.enter_async_context(Tasks())
        files = ServedFiles(state, objects, Pins(objects, settings.worker_id), tasks, released)
        files.load([*state.glob("machines/*"), *state.glob("bases/*")])
        fetcher = Fetcher(objects, files, tasks)
        # The next vmm would do it too, but a worker may never start again.
        stack.push_async_callback(_clean_up, files)
        with closing(await fetcher.listen(state)):
            tasks.spawn(pager.run())
            tasks.every(1, files.remove_unused)
            tasks.every(1, files.release_pins)
            yield Serving(pager, files, fetcher)


async def _clean_up(files: ServedFiles) -> None:
    await files.remove_unused()
    with suppress(CaissonError, OSError):
        await asyncio.wait_for(files.release_pins(), _CLEAN_UP_SECONDS)
