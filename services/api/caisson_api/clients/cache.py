"""The api's cache of what the vault and the scheduler have said.

An answer's age counts from when it was asked for. While it is fresh, it is served. After that the
source is asked again, in a lookup that concurrent callers share. Only if that lookup fails with an
outage or outlasts the timeout is the old answer served stale, up to a second age.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.error_pb2 import ErrorReason

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
T = TypeVar("T")

# Any other error is the source's answer, and ends the one before.
OUTAGES = (Reason.UNAVAILABLE, Reason.DEADLINE_EXCEEDED, Reason.INTERNAL)
REFUSAL_SECONDS = 1.0


@dataclass(frozen=True)
class CachePolicy:
    size: int
    fresh_seconds: float = math.inf
    stale_seconds: float = math.inf
    # How long the source may be silent before it counts as down.
    timeout: Callable[[], float] = lambda: math.inf
    # The reason that is cached briefly too, and apart, so that bad requests evict no answer.
    refusal: ErrorReason.ValueType | None = None


@dataclass
class _Entry(Generic[V]):
    value: V
    asked: float
    expired: bool = False


@dataclass(eq=False)
class _Lookup(Generic[V]):
    asked: float
    task: asyncio.Task[V] = field(init=False)
    waiters: int = 0
    # The invalidations since it began. An answer that one of them matches is not kept.
    outdated: list[Callable[[V], bool]] = field(default_factory=list)


class Cache(Generic[K, V]):
    def __init__(
        self, policy: CachePolicy, aliases: Callable[[K, V], Iterable[K]] = lambda *_: ()
    ) -> None:
        """`aliases` gives the other keys that an answer holds for."""
        self._policy = policy
        self._aliases = aliases
        self._entries: OrderedDict[K, _Entry[V]] = OrderedDict()
        self._refusals: OrderedDict[K, _Entry[str]] = OrderedDict()
        # Those whose answer is still wanted, oldest first.
        self._lookups: dict[K, list[_Lookup[V]]] = {}
        self._tasks: set[asyncio.Task[V]] = set()

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def get(
        self,
        key: K,
        load: Callable[[], Awaitable[V]],
        *,
        allow_stale: bool = True,
        fresh_seconds: float = math.inf,
    ) -> V:
        """`load` runs in the context of the first caller, and serves all who have that key."""
        oldest = time.monotonic() - min(fresh_seconds, self._policy.fresh_seconds)
        if (entry := self._entries.get(key)) and not entry.expired and entry.asked > oldest:
            self._entries.move_to_end(key)
            return entry.value
        self._raise_refusal(key)
        lookup = self._join(key, load, oldest)
        lookup.waiters += 1
        try:
            while allow_stale and not lookup.task.done() and (entry := self._stale(key)):
                silent_since = min(lookup.asked, self._lookups.get(key, [lookup])[0].asked)
                if (left := silent_since + self._policy.timeout() - time.monotonic()) <= 0:
                    return entry.value
                await asyncio.wait([lookup.task], timeout=left if left < math.inf else None)
            return await asyncio.shield(lookup.task)
        except CaissonError as error:
            if allow_stale and error.reason in OUTAGES and (entry := self._stale(key)):
                return entry.value
            raise CaissonError(error.reason, error.message, error.retry_after) from None
        finally:
            lookup.waiters -= 1
            # Otherwise unauthenticated clients could leave any number of lookups behind.
            if not lookup.waiters and key not in self._entries:
                self._unlist(key, [lookup])
                lookup.task.cancel()

    def peek(self, key: K) -> V | None:
        """The last answer, however old."""
        return entry.value if (entry := self._entries.get(key)) else None

    def items(self) -> Iterator[tuple[K, V]]:
        return ((key, entry.value) for key, entry in self._entries.items())

    def put(self, key: K, value: V) -> None:
        self._keep(key, value, time.monotonic())

    def drop(self, matches: Callable[[V], bool], key: K | None = None) -> None:
        """For answers that are wrong, also those still to come. With no key, it tests them all."""
        for each in self._invalidate(matches, key):
            del self._entries[each]

    def expire(self, matches: Callable[[V], bool]) -> None:
        """As `drop`, for answers that may have changed but would still do in an outage."""
        for each in self._invalidate(matches, None):
            self._entries[each].expired = True

    def _invalidate(self, matches: Callable[[V], bool], key: K | None) -> list[K]:
        for each in self._lookups if key is None else [key]:
            for lookup in self._lookups.get(each, ()):
                lookup.outdated.append(matches)
        if key is None:
            return [each for each, value in self.items() if matches(value)]
        return [key] if key in self._entries and matches(self._entries[key].value) else []

    def _stale(self, key: K) -> _Entry[V] | None:
        entry = self._entries.get(key)
        in_time = entry and time.monotonic() - entry.asked < self._policy.stale_seconds
        return entry if in_time else None

    def _raise_refusal(self, key: K) -> None:
        refusal = self._refusals.get(key)
        if refusal and self._policy.refusal and time.monotonic() - refusal.asked < REFUSAL_SECONDS:
            raise CaissonError(self._policy.refusal, refusal.value)

    def _join(self, key: K, load: Callable[[], Awaitable[V]], oldest: float) -> _Lookup[V]:
        """A lookup is shared only while its answer would count as fresh."""
        lookups = self._lookups.setdefault(key, [])
        if not lookups or lookups[-1].asked <= oldest or lookups[-1].outdated:
            lookup = _Lookup[V](time.monotonic())
            lookup.task = asyncio.create_task(self._look_up(key, load, lookup))
            lookup.task.add_done_callback(self._ended)
            self._tasks.add(lookup.task)
            lookups.append(lookup)
        return lookups[-1]

    async def _look_up(self, key: K, load: Callable[[], Awaitable[V]], lookup: _Lookup[V]) -> V:
        try:
            value = await load()
            if self._settle(key, lookup):
                self._take(key, value, lookup)
            return value
        except CaissonError as error:
            if error.reason not in OUTAGES and self._settle(key, lookup):
                self._entries.pop(key, None)
                if error.reason == self._policy.refusal:
                    self._insert(self._refusals, key, _Entry(error.message, lookup.asked))
            raise
        finally:
            self._unlist(key, [lookup])

    def _settle(self, key: K, lookup: _Lookup[V]) -> bool:
        """Whether its answer is the latest. If so, those of earlier lookups are not wanted."""
        if lookup not in (lookups := self._lookups.get(key, [])):
            return False
        self._unlist(key, lookups[: lookups.index(lookup)])
        return True

    def _take(self, key: K, value: V, lookup: _Lookup[V]) -> None:
        if not any(test(value) for test in lookup.outdated):
            for each in (*self._aliases(key, value), key):
                self._keep(each, value, lookup.asked)
        # One that is not kept still shows the answer before it to be wrong.
        elif (old := self._entries.get(key)) and old.asked <= lookup.asked and old.value != value:
            del self._entries[key]

    def _unlist(self, key: K, unwanted: list[_Lookup[V]]) -> None:
        if rest := [each for each in self._lookups.pop(key, []) if each not in unwanted]:
            self._lookups[key] = rest

    def _keep(self, key: K, value: V, asked: float) -> None:
        if key not in self._entries or self._entries[key].asked <= asked:
            self._refusals.pop(key, None)
            self._insert(self._entries, key, _Entry(value, asked))

    def _insert(self, table: OrderedDict[K, T], key: K, entry: T) -> None:
        table[key] = entry
        table.move_to_end(key)
        if len(table) > self._policy.size:
            table.popitem(last=False)

    def _ended(self, task: asyncio.Task[V]) -> None:
        self._tasks.discard(task)
        # Its callers may all have had the stale answer.
        if not task.cancelled():
            task.exception()


@dataclass(frozen=True)
class Caches:
    """Makes the caches of one service's answers. Closing `exits` ends their lookups."""

    exits: AsyncExitStack
    timeout: Callable[[], float]
    stale_seconds: float

    def expiring(
        self, size: int, fresh_seconds: float, refusal: ErrorReason.ValueType | None = None
    ) -> CachePolicy:
        return CachePolicy(size, fresh_seconds, self.stale_seconds, self.timeout, refusal)

    def new(
        self, policy: CachePolicy, aliases: Callable[[K, V], Iterable[K]] = lambda *_: ()
    ) -> Cache[K, V]:
        cache = Cache(policy, aliases)
        self.exits.push_async_callback(cache.aclose)
        return cache
