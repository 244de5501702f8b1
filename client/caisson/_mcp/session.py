"""One model's sandboxes and snapshots.

The model knows them by names that mean something only here. No id, template or rule of its own
reaches the API, so it can touch nothing else that the key can.
"""

import asyncio
import itertools
import secrets
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from caisson import errors
from caisson._async.client import AsyncClient
from caisson._async.sandbox import AsyncSandbox
from caisson.records import Snapshot

T = TypeVar("T")

MAIN = "main"
LABEL = "mcp-session"
MAX_SNAPSHOTS = 20


class Session:
    """`creation` is the operator's arguments to `AsyncSandbox.create`."""

    def __init__(
        self, client: AsyncClient, creation: Mapping[str, Any], max_sandboxes: int
    ) -> None:
        self._client = client
        self._label = {LABEL: secrets.token_hex(8)}
        self._creation = {**creation, "labels": {**creation.get("labels", {}), **self._label}}
        self._max_sandboxes = max_sandboxes
        self._sandboxes: dict[str, AsyncSandbox] = {}
        self._snapshots: dict[str, Snapshot] = {}
        self._fork_numbers = itertools.count(1)
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._has_created = False

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that ends with the session at the latest."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # Whoever asked for it may be gone by the time that it fails.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    @asynccontextmanager
    async def using(self, name: str) -> AsyncGenerator[AsyncSandbox, None]:
        if name == MAIN and name not in self._sandboxes:
            await self._change(self._create_main())
        box = self._find(name)
        try:
            yield box
        except (errors.SandboxNotFoundError, errors.WrongStateError):
            if not await self._has_ended(box):
                raise
            self._forget(box)
            raise errors.SandboxNotFoundError(
                f"Sandbox {name!r} has ended, and its files and snapshots are gone."
                + " The next call starts a fresh one." * (name == MAIN)
            ) from None
        except errors.SandboxLostError:
            raise errors.SandboxLostError(
                f"Sandbox {name!r} has crashed. Use rollback, or delete_sandbox to start afresh."
            ) from None

    async def fork(self, box: AsyncSandbox, count: int) -> list[str]:
        async def fork() -> list[str]:
            self._require_room(count)
            copies = {f"fork-{next(self._fork_numbers)}": each for each in await box.fork(count)}
            self._sandboxes |= copies
            return list(copies)

        return await self._change(fork())

    async def snapshot(self, box: AsyncSandbox, name: str) -> None:
        async def snapshot() -> None:
            replaced = self._snapshots.get(name)
            if not replaced and len(self._snapshots) >= MAX_SNAPSHOTS:
                raise errors.LimitExceededError(
                    f"There are {MAX_SNAPSHOTS} snapshots already. Use a name again to replace one."
                )
            self._snapshots[name] = await box.snapshot(temporary=True)
            if replaced:
                with suppress(errors.NotFoundError):
                    await self._client.snapshots.delete(replaced)

        await self._change(snapshot())

    async def rollback(self, box: AsyncSandbox, name: str) -> None:
        async def rollback() -> None:
            if name not in self._snapshots:
                known = ", ".join(self._snapshots) or "none yet"
                raise errors.NotFoundError(f"No snapshot is named {name!r}. There are: {known}.")
            await box.rollback(self._snapshots[name])

        await self._change(rollback())

    async def delete(self, name: str) -> None:
        async def delete() -> None:
            box = self._find(name)
            with suppress(errors.SandboxNotFoundError):
                await box.delete()
            self._forget(box)

        await self._change(delete())

    async def contents(self) -> dict[str, list[str]]:
        """The names of each sandbox's snapshots, by its own."""
        for box in list(self._sandboxes.values()):
            if await self._has_ended(box):
                self._forget(box)
        return {
            name: [each for each, taken in self._snapshots.items() if taken.sandbox_id == box.id]
            for name, box in self._sandboxes.items()
        }

    async def close(self) -> None:
        """Deletes every sandbox, and with them their snapshots."""
        unfinished = list(self._tasks)
        for task in unfinished:
            task.cancel()
        # Clients allow only seconds for this, so it does not wait for the tasks first.
        await self._delete_all()
        if unfinished:
            await asyncio.wait(unfinished)
            await self._delete_all()

    async def _delete_all(self) -> None:
        if self._has_created:
            boxes = await AsyncSandbox.list(labels=self._label, client=self._client)
            await asyncio.gather(*(box.delete() for box in boxes))

    async def _change(self, change: Coroutine[Any, Any, T]) -> T:
        """One at a time, and to its end even if the call is cancelled, so that names stay true."""

        async def in_turn() -> T:
            try:
                async with self._changing:
                    return await change
            finally:
                change.close()

        return await asyncio.shield(self.start(in_turn()))

    async def _create_main(self) -> None:
        if MAIN not in self._sandboxes:
            self._require_room(1)
            self._has_created = True
            self._sandboxes[MAIN] = await AsyncSandbox.create(**self._creation, client=self._client)

    def _require_room(self, count: int) -> None:
        if len(self._sandboxes) + count > self._max_sandboxes:
            raise errors.LimitExceededError(
                f"The limit is {self._max_sandboxes} sandboxes, and there are "
                f"{len(self._sandboxes)}. Make room with delete_sandbox."
            )

    def _find(self, name: str) -> AsyncSandbox:
        if name not in self._sandboxes:
            known = ", ".join(self._sandboxes) or "none yet"
            raise errors.SandboxNotFoundError(f"No sandbox is named {name!r}. There are: {known}.")
        return self._sandboxes[name]

    def _forget(self, box: AsyncSandbox) -> None:
        self._sandboxes = {name: each for name, each in self._sandboxes.items() if each is not box}
        self._snapshots = {
            name: each for name, each in self._snapshots.items() if each.sandbox_id != box.id
        }

    @staticmethod
    async def _has_ended(box: AsyncSandbox) -> bool:
        try:
            return (await box.refresh()).state == "deleted"
        except errors.SandboxNotFoundError:
            return True
