"""Holds the calls that wait for room or for a quota, until it is their turn.

The queue is a table that all replicas share. Each reads it, works out the turns, and lets its own
calls go. It polls while they wait, since room can appear with no event. A call that meets an empty
queue and finds room never touches the table: the replica's last reading says that none waits.
"""

import asyncio
import math
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

from google.protobuf.message import Message
from prometheus_client import Histogram

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.model.scopes import lineage, tenant_of
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.db import waiters, workers
from caisson_scheduler.db.idempotency import IdempotencyKey
from caisson_scheduler.db.waiters import Call, Place, Row
from caisson_scheduler.model import turns
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import RESIDENT, Verb
from caisson_scheduler.model.turns import Cause, Demand, Verdict, Waiter
from caisson_scheduler.model.worker import PlacementRequest

T = TypeVar("T")

_POLL_SECONDS = 0.1
# With no call of its own waiting. This only makes up for a notification that was lost.
_IDLE_SECONDS = 1
_CAUSES = {Reason.NO_CAPACITY: Cause.ROOM, Reason.QUOTA_EXCEEDED: Cause.QUOTA}
_WAITS = Histogram(
    "caisson_queue_wait_seconds",
    "How long calls stayed in the queue, by how that ended.",
    ["outcome"],
    buckets=(0.25, 1, 5, 15, 60, 300, 1800),
)
_ENDS = {outcome: _WAITS.labels(outcome) for outcome in ("served", "refused", "left")}


def wait_of(asked: Message) -> int | None:
    """The wait that a request sets, if it does."""
    return next(
        (value for field, value in asked.ListFields() if field.name == "wait_seconds"), None
    )


class _MustWaitError(Exception):
    """An attempt found no room, or calls before it. It has done nothing."""


class Ticket:
    """One call's dealings with the queue."""

    def __init__(
        self, queue: "Queue", verb: Verb, key: IdempotencyKey | None, seconds: float
    ) -> None:
        self._queue, self._verb, self._key, self._seconds = queue, verb, key, seconds
        # The sandbox that it forks or restores, as last read.
        self.sandbox: Sandbox | None = None
        self.call = Call(key.digest.hex() if key else new_id(), verb)
        self.demand: Demand | None = None
        # Why its last attempt was refused, if it was.
        self.cause: Cause | None = None
        # Kept after it is served, so that a start which must be made again loses no place.
        self.place: Place | None = None
        self.deadline = math.inf
        self.answer: asyncio.Future[Verdict | None] | None = None
        self._since: float | None = None
        self._turn: Verdict | None = None
        self._refusal: CaissonError | None = None
        self._asked = False

    @property
    def has_row(self) -> bool:
        return self._seconds > 0

    def may_claim(self, scope: str) -> bool:
        """Whether it may take a warm VM, which could be on any worker."""
        return not self._turn.taken if self._turn else not self._queue.is_ahead_of(scope)

    def ask(self, request: PlacementRequest, scope: str, count: int) -> PlacementRequest:
        """Call it before reserving. Gives what to reserve, unless others wait before it."""
        sandbox, new = self.sandbox, self._verb in (Verb.CREATE, Verb.FORK)
        resident = bool(sandbox and sandbox.state in RESIDENT)
        displaced = bool(sandbox and sandbox.wake_after_start and not new)
        if sandbox and not new:
            self.demand = Demand(scope, request, count, sandbox.shape, resident or displaced)
        else:
            self.demand = Demand(scope, request, count, beside_parent=resident)
        self._asked = True
        # Calls that wake one sandbox share a place and a verdict. A resize asks for another shape.
        wakes = not new and self._verb is not Verb.RESIZE
        owed = displaced and not self.demand.amounts.memory_mib
        self.call = Call(
            sandbox.id if sandbox and wakes else self.call.id,
            self._verb,
            *((sandbox.id, sandbox.version) if sandbox else ("", 0)),
            self._key.digest if self._key else None,
            urgent=owed or self._seconds == math.inf,
        )
        if self._turn:
            return replace(request, exclude=request.exclude | self._turn.taken)
        if self._queue.is_ahead_of(scope):
            raise _MustWaitError
        return request

    @asynccontextmanager
    async def placing(self) -> AsyncIterator[None]:
        """Goes round the transaction that reserves, at whose end a quota may still refuse."""
        self._asked = False
        try:
            yield
        except CaissonError as error:
            if not self._asked or error.reason not in _CAUSES:
                raise
            self.cause, self._refusal = _CAUSES[error.reason], error
            raise _MustWaitError from None
        self.end("served")

    async def in_turn(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Makes an attempt, and again at each turn until one finds room."""
        while True:
            with suppress(_MustWaitError):
                return await attempt()
            await self._wait()

    async def _wait(self) -> None:
        """Returns at its turn, or when its sandbox has changed. Raises if its time runs out."""
        turn, self._turn = self._turn, None
        if turn and self._refusal and time.monotonic() >= self.deadline:
            raise self._gave_up(self._refusal)
        first = self.deadline == math.inf
        self._since = self._since or time.monotonic()
        if first:
            self.deadline = self._since + self._seconds
        waited = await self._queue.join(self, at_once=turn is None)
        if first:  # A repeat of a call does not start its wait afresh.
            self.deadline -= waited
            self._since -= waited
        self.answer = asyncio.get_running_loop().create_future()
        verdict = await self.answer
        if verdict and verdict.error:
            if not verdict.cause:
                raise verdict.error
            own = self._refusal
            raise self._gave_up(own if own and verdict.cause is self.cause else verdict.error)
        self._turn, self._refusal, self.cause = verdict, None, None

    def _gave_up(self, error: CaissonError) -> CaissonError:
        seconds = time.monotonic() - (self._since or 0)
        waited = f" The call waited {seconds:.0f} s, and can be given longer." * self.has_row
        return CaissonError(error.reason, error.message + waited, retry_after=1)

    def end(self, outcome: str) -> None:
        self._turn = None
        if self._queue.leave(self) and self.has_row and self._since:
            _ENDS[outcome].observe(time.monotonic() - self._since)


class Queue:
    def __init__(self, settings: SchedulerSettings, database: Database, replica_id: int) -> None:
        self._settings, self._database, self._replica_id = settings, database, replica_id
        # Those of this replica that are in the queue, in order of arrival.
        self._tickets: dict[Ticket, None] = {}
        # From the last reading: whether any call waits for what all share, and whose calls wait.
        self._contended = False
        self._tenants: set[str] = set()
        self._changed = asyncio.Event()
        self._next_expiry = 0.0
        self._stopped = False

    @contextmanager
    def ticket(
        self, verb: Verb, key: IdempotencyKey | None, seconds: float | None
    ) -> Iterator[Ticket]:
        """None is the default wait. Only Caisson's own calls wait for ever, and they go first."""
        seconds = self._settings.default_wait_seconds if seconds is None else seconds
        if seconds < math.inf:
            seconds = min(seconds, self._settings.max_wait_seconds)
        ticket = Ticket(self, verb, key, seconds)
        try:
            yield ticket
        except asyncio.CancelledError:
            ticket.end("left")
            raise
        except Exception:
            ticket.end("refused")
            raise
        ticket.end("served")

    def is_ahead_of(self, scope: str) -> bool:
        """Whether calls wait that a newcomer of this scope might overtake."""
        return self._contended or tenant_of(scope) in self._tenants

    def notify(self) -> None:
        self._changed.set()

    async def join(self, ticket: Ticket, at_once: bool) -> float:
        """Gives how long an earlier call with its key has waited."""
        call, demand, waited = ticket.call, ticket.demand, 0.0
        assert demand
        self._tickets[ticket] = None
        if ticket.has_row:
            self._note_waiting(demand.scope, ticket.cause)
            left = max(ticket.deadline - time.monotonic(), 0)
            most = math.inf if call.urgent or ticket.place else self._settings.max_waiting
            # With no lock, so calls that join at the same moment can pass the bound by a few.
            async with self._database.connection() as connection:
                if await waiters.count_others(connection, call.id, demand.scope) >= most:
                    raise CaissonError(
                        Reason.NO_CAPACITY,
                        f"There is no room, and {most} calls of this tenant's wait already. "
                        "Try again later, or have scheduler.max_waiting raised.",
                    )
                ticket.place, waited = await waiters.join(
                    connection,
                    call,
                    demand,
                    ticket.cause,
                    self._replica_id,
                    None if left == math.inf else left,
                    ticket.place,
                )
        if self._stopped:
            raise _stopping()
        # One that was refused at its turn waits for the next poll, or it could spin.
        if at_once:
            self.notify()
        return waited

    def leave(self, ticket: Ticket) -> bool:
        """The next reading removes its row."""
        if ticket not in self._tickets:
            return False
        del self._tickets[ticket]
        self.notify()
        return True

    def _note_waiting(self, scope: str, cause: Cause | None, round_: int | None = None) -> None:
        """One that is only passing through does not count, or a busy queue would never empty."""
        if cause:
            self._contended |= cause is Cause.ROOM or round_ is not None
            self._tenants.add(tenant_of(scope))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leave it before the server stops, so that calls keep their places across a restart."""
        try:
            async with Tasks() as tasks:
                tasks.every(0, self._poll)
                yield
        finally:
            self._stopped = True
            for ticket in self._tickets:
                if ticket.answer and not ticket.answer.done():
                    ticket.answer.set_exception(_stopping())

    async def _poll(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS if self._tickets else _IDLE_SECONDS):
                await self._changed.wait()
        self._changed.clear()
        began = time.monotonic()
        try:
            await self.advance()
        except CaissonError as error:
            for ticket, answer in self._unanswered():
                if time.monotonic() >= ticket.deadline:
                    answer.set_exception(CaissonError(error.reason, error.message))
            await asyncio.sleep(_IDLE_SECONDS)
            raise
        # However long the queue, the calls that make room get at least half of the time.
        await asyncio.sleep(min(time.monotonic() - began, _IDLE_SECONDS))

    def _unanswered(self) -> list[tuple[Ticket, "asyncio.Future[Verdict | None]"]]:
        return [(t, t.answer) for t in self._tickets if t.answer and not t.answer.done()]

    async def advance(self) -> None:
        """Reads the queue, and answers this replica's calls whose turn or deadline has come."""
        # Taken first, so that the reading has the row of each.
        asking, me = self._unanswered(), self._replica_id
        async with self._database.connection() as connection:
            # Before the workers and quotas, so that a call being placed is in one or the other.
            rows = {row.waiter.id: row for row in await waiters.load(connection)}
            present = {ticket.call.id for ticket in self._tickets}
            if gone := [id_ for id_, row in rows.items() if row.owner == me and id_ not in present]:
                await waiters.remove(connection, gone, me)
                rows = {id_: rows[id_] for id_ in rows.keys() - gone}
            if time.monotonic() >= self._next_expiry:
                self._next_expiry = time.monotonic() + (_IDLE_SECONDS if rows else 60)
                await waiters.expire(connection)
            elif rows:
                self._next_expiry = min(self._next_expiry, time.monotonic() + _IDLE_SECONDS)
            verdicts: dict[str, Verdict] = {}
            if asking:
                line = [*_without_rows(asking, rows), *(row.waiter for row in rows.values())]
                scopes = {each for waiter in line for each in lineage(waiter.demand.scope)}
                allowances = await waiters.allowances(connection, scopes)
                verdicts = turns.decide(line, await workers.load(connection), allowances)
                if changed := _changed(rows, verdicts, me):
                    await waiters.note(connection, changed, me)
        self._remember(rows, verdicts)
        for ticket, answer in asking:
            if not answer.done():
                _answer(ticket, answer, rows.get(ticket.call.id), verdicts.get(ticket.call.id))

    def _remember(self, rows: dict[str, Row], verdicts: dict[str, Verdict]) -> None:
        self._contended, self._tenants = False, set()
        for id_, row in rows.items():
            verdict = verdicts.get(id_) or Verdict(row.waiter.round)
            self._note_waiting(row.waiter.demand.scope, verdict.cause or row.cause, verdict.round)
        for ticket in self._tickets:
            if ticket.has_row and ticket.demand and ticket.call.id not in rows:
                self._note_waiting(ticket.demand.scope, ticket.cause)


def _without_rows(asking: Sequence[tuple[Ticket, object]], rows: dict[str, Row]) -> list[Waiter]:
    """Calls that will not wait are judged once, as the last to arrive."""
    return [
        Waiter(id_, ticket.demand, sys.maxsize, urgent=ticket.call.urgent)
        for id_, ticket in {t.call.id: t for t, _ in asking if not t.has_row}.items()
        if ticket.demand and id_ not in rows
    ]


def _changed(rows: dict[str, Row], verdicts: dict[str, Verdict], me: int) -> dict[str, Verdict]:
    return {
        id_: verdict
        for id_, row in rows.items()
        if row.owner == me
        and ((verdict := verdicts[id_]).round, verdict.cause or row.cause)
        != (row.waiter.round, row.cause)
    }


def _answer(
    ticket: Ticket,
    answer: "asyncio.Future[Verdict | None]",
    row: Row | None,
    verdict: Verdict | None,
) -> None:
    """None sends the call round again: it may have nothing left to do, or have lost its row."""
    if ticket.place and verdict:
        ticket.place = ticket.place._replace(round=verdict.round)
    outdated = ticket.has_row and (
        not row
        or row.owner is None
        or (row.is_placed and not ticket.call.sandbox_id)
        or row.sandbox_version != ticket.call.sandbox_version
    )
    if verdict and verdict.cause and time.monotonic() >= ticket.deadline:
        answer.set_result(verdict)
    elif outdated:
        answer.set_result(None)
    elif verdict and not verdict.cause:
        answer.set_result(verdict)


def _stopping() -> CaissonError:
    return CaissonError(
        Reason.UNAVAILABLE, "The scheduler stopped while the call was waiting. Try again."
    )
