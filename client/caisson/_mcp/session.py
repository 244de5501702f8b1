"""The sandboxes and snapshots of one connection, which many conversations may share.

Nothing in MCP tells conversations apart. So each sandbox has a handle that cannot be guessed, and
no reply shows a handle or a snapshot to a call that lacks one of the same family. No id, template
or rule of the model's reaches the API, so it can touch nothing else that the key can.
"""

import asyncio
import itertools
import math
import secrets
import time
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from caisson import errors
from caisson._async.client import AsyncClient
from caisson._async.sandbox import AsyncSandbox
from caisson._sync import lease_renewal
from caisson.records import Snapshot

T = TypeVar("T")

LABEL = "mcp-session"
MAX_SNAPSHOTS = 20
# Calls renew it, since a server outlives its conversations and sleeps with its user's laptop.
LEASE_SECONDS = 24 * 3600


@dataclass(eq=False)
class _Family:
    """A sandbox from `create`, and all that were forked from it."""

    snapshots: dict[str, Snapshot] = field(default_factory=dict)


@dataclass
class _Tracked:
    box: AsyncSandbox
    family: _Family
    renewed: float = -math.inf

    @property
    def sleeps(self) -> bool:
        """One that was preempted keeps its place, or its next call could be refused."""
        return self.box.info.state == "suspended" and not self.box.info.preempted


class McpSession:
    """`creation` is the operator's arguments to `AsyncSandbox.create`."""

    def __init__(
        self, client: AsyncClient, creation: Mapping[str, Any], max_sandboxes: int
    ) -> None:
        self._client = client
        self._label = {LABEL: secrets.token_hex(8)}
        self._creation = {**creation, "labels": {**creation.get("labels", {}), **self._label}}
        self._max_sandboxes = max_sandboxes
        self._tracked: dict[str, _Tracked] = {}
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._has_created = False
        # Parents whose forks may exist although no reply has named them.
        self._forking: set[str] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that ends with the session at the latest."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # Whoever asked for it may be gone by the time that it fails.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    @asynccontextmanager
    async def using(self, handle: str) -> AsyncGenerator[AsyncSandbox, None]:
        tracked = self._find(handle)
        await self._renew(tracked)
        try:
            if tracked.sleeps:
                await self._change(self._wake(tracked))
            yield tracked.box
        except (errors.SandboxNotFoundError, errors.WrongStateError):
            if not await self._has_ended(tracked.box):
                raise
            self._forget(tracked)
            raise errors.SandboxNotFoundError(
                "That sandbox has ended, and its files and snapshots are gone. Use create_sandbox."
            ) from None
        except errors.SandboxLostError:
            raise errors.SandboxLostError(
                "That sandbox has crashed. Use rollback, or delete it and create another."
            ) from None

    async def create(self) -> str:
        async def create() -> str:
            await self._require_room(1)
            self._has_created = True
            box = await AsyncSandbox.create(
                **self._creation, lease=LEASE_SECONDS, client=self._client
            )
            return self._track(_Tracked(box, _Family(), time.time()))

        return await self._change(create())

    async def fork(self, handle: str, count: int) -> list[str]:
        async def fork() -> list[str]:
            parent = self._find(handle)
            await self._require_room(count)
            self._forking.add(parent.box.id)
            boxes = await parent.box.fork(count, public=self._creation.get("public", False))
            copies = [_Tracked(box, parent.family) for box in boxes]
            handles = [self._track(copy) for copy in copies]
            self._forking.discard(parent.box.id)
            await asyncio.gather(*map(self._renew, copies))
            return handles

        return await self._change(fork())

    async def snapshot(self, handle: str, name: str) -> None:
        async def snapshot() -> None:
            tracked = self._find(handle)
            replaced = tracked.family.snapshots.get(name)
            if not replaced and len(tracked.family.snapshots) >= MAX_SNAPSHOTS:
                raise errors.LimitExceededError(
                    f"There are {MAX_SNAPSHOTS} snapshots already. Use a name again to replace one."
                )
            taken = await tracked.box.snapshot(temporary=True)
            tracked.family.snapshots[name] = taken
            if replaced:
                with suppress(errors.NotFoundError):
                    await self._client.snapshots.delete(replaced)

        await self._change(snapshot())

    async def rollback(self, handle: str, name: str) -> None:
        async def rollback() -> None:
            tracked = self._find(handle)
            if name not in tracked.family.snapshots:
                known = ", ".join(tracked.family.snapshots) or "none yet"
                raise errors.NotFoundError(f"No snapshot is named {name!r}. There are: {known}.")
            await tracked.box.rollback(tracked.family.snapshots[name])

        await self._change(rollback())

    async def delete(self, handle: str) -> None:
        async def delete() -> None:
            tracked = self._find(handle)
            with suppress(errors.SandboxNotFoundError):
                await tracked.box.delete()
            self._forget(tracked)

        await self._change(delete())

    async def contents(self, handle: str) -> dict[str, list[str]]:
        """The names of the snapshots of each sandbox in a family, by its handle."""
        family = self._find(handle).family
        await self._refresh(
            [tracked for tracked in self._tracked.values() if tracked.family is family]
        )
        return {
            its: [
                name for name, each in family.snapshots.items() if each.sandbox_id == tracked.box.id
            ]
            for its, tracked in self._tracked.items()
            if tracked.family is family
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
            # A fork that someone else made has the label too, and is theirs.
            own = {tracked.box.id for tracked in self._tracked.values()}
            parents = {"", *self._forking}
            await asyncio.gather(
                *(box.delete() for box in boxes if box.id in own or box.info.parent_id in parents)
            )

    async def _change(self, change: Coroutine[Any, Any, T]) -> T:
        """One at a time, and to its end even if the call is cancelled, so that names stay true."""

        async def in_turn() -> T:
            try:
                async with self._changing:
                    return await change
            finally:
                change.close()

        return await asyncio.shield(self.start(in_turn()))

    async def _renew(self, tracked: _Tracked) -> None:
        # Wall time, since the monotonic clock stops while a laptop sleeps.
        if abs(time.time() - tracked.renewed) > lease_renewal.RENEWAL_SECONDS:
            tracked.renewed = time.time()
            await tracked.box._renew_lease(LEASE_SECONDS)

    async def _wake(self, tracked: _Tracked) -> None:
        await self._require_room(1, besides=tracked)
        if (await tracked.box.refresh()).state == "suspended":
            await tracked.box.resume()

    async def _require_room(self, count: int, besides: _Tracked | None = None) -> None:
        """Suspended ones do not count, or conversations that are over would keep new ones out."""

        def awake() -> list[_Tracked]:
            others = (tracked for tracked in self._tracked.values() if tracked is not besides)
            return [tracked for tracked in others if not tracked.sleeps]

        if len(awake()) + count > self._max_sandboxes:
            await self._refresh(awake())
        if len(awake()) + count > self._max_sandboxes:
            raise errors.LimitExceededError(
                f"The limit is {self._max_sandboxes} sandboxes awake, and {len(awake())} are, "
                "in all conversations. Delete one of yours, or try again when an idle one has "
                "been suspended."
            )

    async def _refresh(self, some: list[_Tracked]) -> None:
        endings = await asyncio.gather(*(self._has_ended(tracked.box) for tracked in some))
        for tracked in itertools.compress(some, endings):
            self._forget(tracked)

    def _track(self, tracked: _Tracked) -> str:
        handle = f"box-{secrets.token_hex(16)}"
        self._tracked[handle] = tracked
        return handle

    def _find(self, handle: str) -> _Tracked:
        if tracked := self._tracked.get(handle.strip()):
            return tracked
        raise errors.SandboxNotFoundError(
            "No sandbox has that handle. Pass one that create_sandbox or fork gave, or if it has "
            "ended, use create_sandbox."
        )

    def _forget(self, tracked: _Tracked) -> None:
        self._tracked = {
            handle: each for handle, each in self._tracked.items() if each is not tracked
        }
        tracked.family.snapshots = {
            name: each
            for name, each in tracked.family.snapshots.items()
            if each.sandbox_id != tracked.box.id
        }

    @staticmethod
    async def _has_ended(box: AsyncSandbox) -> bool:
        try:
            return (await box.refresh()).state == "deleted"
        except errors.SandboxNotFoundError:
            return True
