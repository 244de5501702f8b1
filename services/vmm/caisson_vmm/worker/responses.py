"""The responses that this worker's sandboxes are reading and writing.

The scheduler says which object a sandbox may read or write. One that is being written here can be
read meanwhile, so those who wait for the same download all get it as it comes.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.locks import Locks
from caisson_lib.base.tasks import Tasks
from caisson_proto.scheduler.v1 import claim_pb2
from caisson_proto.vmm.v1.response_pb2 import OpenResponseResponse as Opened
from caisson_proto.vmm.v1.response_pb2 import ReadResponseResponse
from caisson_proto.vmm.v1.storage_pb2 import Segment
from caisson_vmm.model.pages import SEGMENT
from caisson_vmm.store.manifests import CONTENT
from caisson_vmm.store.objects import Objects
from caisson_vmm.worker.response_body import BodyWriter, read_segment

if TYPE_CHECKING:
    from caisson_proto.scheduler.v1.claim_pb2_grpc import ClaimServiceAsyncStub

T = TypeVar("T")

MAX_BODY_BYTES = 64 << 30
MAX_FETCH_SECONDS = 3600
MAX_FETCHES_PER_SANDBOX = 256
IDLE_SECONDS = 20
_MAX_READS_PER_SANDBOX = 256
_WAIT_SECONDS = 4
_POLL_SECONDS = 0.25
# The vmm's other threads are for VMs.
_THREADS = 16


@dataclass
class _Fetch:
    """A claim, and what has been written under it. It changes only under `lock`."""

    sandbox_id: str
    object_id: str
    body: BodyWriter
    head: bytes = b""
    closed: bool = False
    began: float = field(default_factory=time.monotonic)
    used: float = field(default_factory=time.monotonic)
    lock: asyncio.Condition = field(default_factory=asyncio.Condition)

    async def until(self, condition: Callable[[], object]) -> None:
        """Call it under the lock. It also ends after a few seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS):
                await self.lock.wait_for(lambda: self.closed or condition())


@dataclass
class _Stored:
    head: bytes
    size: int
    pieces: Mapping[int, Segment]


@dataclass
class _Reading:
    """A sandbox's right to read an object, which spares each read a call to the scheduler."""

    source: _Fetch | _Stored
    used: float = field(default_factory=time.monotonic)


def _broken_off() -> CaissonError:
    return CaissonError(
        Reason.NOT_FOUND, "The response's download was broken off, or its recording was deleted."
    )


class Responses:
    def __init__(
        self,
        objects: Objects,
        claims: "ClaimServiceAsyncStub",
        worker_id: str,
        scratch: Path,
        tasks: Tasks,
        on_garbage: Callable[[], None],
    ) -> None:
        self._objects = objects
        self._claims = claims
        self._worker_id = worker_id
        self._scratch = scratch
        self._tasks = tasks
        self._on_garbage = on_garbage
        # By sandbox, and then by object.
        self._fetches: dict[str, dict[str, _Fetch]] = {}
        self._readings: dict[str, dict[str, _Reading]] = {}
        self._chunks = Locks()
        self._threads = asyncio.Semaphore(_THREADS)

    async def open(self, sandbox_id: str, keys: Sequence[bytes]) -> Opened:
        # To its end, or a caller who leaves could leave a claim that nobody here knows of.
        found, source = await self._tasks.finish(self._find(sandbox_id, keys, claim=True))
        answer = Opened(state=Opened.STATE_BUSY, object_id=found.object_id)
        if found.state == claim_pb2.RESPONSE_STATE_MISSING:
            answer.state = Opened.STATE_MISSING
        elif found.state == claim_pb2.RESPONSE_STATE_CLAIMED:
            answer.state = Opened.STATE_CLAIMED
        elif isinstance(source, _Stored):
            answer.state, answer.head, answer.size = Opened.STATE_STORED, source.head, source.size
        elif source:
            async with source.lock:
                await source.until(lambda: source.head)
                if source.head and not source.closed:
                    answer.state, answer.head = Opened.STATE_GROWING, source.head
        else:
            await asyncio.sleep(_POLL_SECONDS)
        return answer

    async def read(
        self, sandbox_id: str, keys: Sequence[bytes], object_id: str, offset: int, limit: int
    ) -> ReadResponseResponse:
        source = await self._source(sandbox_id, keys, object_id)
        limit = min(limit, SEGMENT - offset % SEGMENT)
        if isinstance(source, _Stored):
            data = await self._read_stored(source.pieces, offset, min(limit, source.size - offset))
            return ReadResponseResponse(data=data, ended=offset + len(data) >= source.size)
        body = source.body
        async with source.lock:
            await source.until(lambda: body.size > offset)
            if not source.closed:
                if body.size <= offset:
                    return ReadResponseResponse()
                if (tail := await self._in_thread(body.read_tail, offset, limit)) is not None:
                    return ReadResponseResponse(data=tail)
        if source.closed:
            return await self.read(sandbox_id, keys, object_id, offset, limit)
        return ReadResponseResponse(data=await self._read_stored(body.pieces, offset, limit))

    async def write(
        self, sandbox_id: str, object_id: str, head: bytes, data: bytes, *, last: bool
    ) -> None:
        # To its end, since a thread cannot be cancelled, and the lock must outlast it.
        await self._tasks.finish(self._write(sandbox_id, object_id, head, data, last))

    async def abandon(self, sandbox_id: str, object_id: str) -> None:
        if fetch := self._fetches.get(sandbox_id, {}).get(object_id):
            await self._tasks.finish(self._abandon(fetch))

    async def tend(self) -> None:
        """Renews claims, and forgets what nobody uses. Call it every few seconds."""
        now = time.monotonic()
        for sandbox_id, readings in list(self._readings.items()):
            for object_id in [i for i, each in readings.items() if now - each.used > IDLE_SECONDS]:
                del readings[object_id]
            if not readings:
                del self._readings[sandbox_id]
        for fetch in [each for own in self._fetches.values() for each in own.values()]:
            idle = now - fetch.used > IDLE_SECONDS and not fetch.lock.locked()
            over = idle or now - fetch.began > MAX_FETCH_SECONDS
            self._tasks.spawn(self._abandon(fetch) if over else self._renew(fetch))

    async def _find(
        self, sandbox_id: str, keys: Sequence[bytes], *, claim: bool
    ) -> tuple[claim_pb2.FindResponseResponse, _Fetch | _Stored | None]:
        full = claim and len(self._fetches.get(sandbox_id, ())) >= MAX_FETCHES_PER_SANDBOX
        found = await self._claims.FindResponse(
            claim_pb2.FindResponseRequest(
                worker_id=self._worker_id,
                sandbox_id=sandbox_id,
                keys=keys,
                claim=claim and not full,
            )
        )
        object_id = found.object_id
        source: _Fetch | _Stored | None
        if found.state == claim_pb2.RESPONSE_STATE_STORED:
            source = await self._in_thread(self._load, object_id)
        elif found.state == claim_pb2.RESPONSE_STATE_CLAIMED:
            body = BodyWriter(self._objects, object_id, self._scratch)
            source = _Fetch(sandbox_id, object_id, body)
            self._fetches.setdefault(sandbox_id, {})[object_id] = source
        else:
            source = next((o[object_id] for o in self._fetches.values() if object_id in o), None)
            if full:
                found.state = claim_pb2.RESPONSE_STATE_PENDING
        if source:
            readings = self._readings.setdefault(sandbox_id, {})
            readings[object_id] = _Reading(source)
            if len(readings) > _MAX_READS_PER_SANDBOX:
                del readings[min(readings, key=lambda each: readings[each].used)]
        return found, source

    async def _source(
        self, sandbox_id: str, keys: Sequence[bytes], object_id: str
    ) -> _Fetch | _Stored:
        reading = self._readings.get(sandbox_id, {}).get(object_id)
        if reading and not (isinstance(reading.source, _Fetch) and reading.source.closed):
            reading.used = time.monotonic()
            return reading.source
        # One at a time, since a better one may have been stored since this one was opened.
        for key in reversed(keys):
            found, source = await self._find(sandbox_id, [key], claim=False)
            if source and found.object_id == object_id:
                return source
        raise _broken_off()

    def _load(self, object_id: str) -> _Stored:
        manifest = self._objects.manifest(object_id)
        file = manifest.files[CONTENT]
        return _Stored(manifest.response_head, file.size, {p.index: p for p in file.segments})

    async def _read_stored(self, pieces: Mapping[int, Segment], offset: int, size: int) -> bytes:
        if size <= 0:
            return b""
        index, start = divmod(offset, SEGMENT)
        piece = pieces.get(index)
        # So that many readers fetch a chunk from the bucket once.
        async with self._chunks.of(piece.digest.hex() if piece else ""):
            return await self._in_thread(read_segment, self._objects, piece, start, start + size)

    async def _write(
        self, sandbox_id: str, object_id: str, head: bytes, data: bytes, last: bool
    ) -> None:
        if not (fetch := self._fetches.get(sandbox_id, {}).get(object_id)):
            raise _broken_off()
        body = fetch.body
        async with self._changing(fetch):
            fetch.head, size = fetch.head or head, body.size + len(data)
            if size > MAX_BODY_BYTES:
                message = f"A recorded response may have {MAX_BODY_BYTES >> 30} GiB."
                raise CaissonError(Reason.LIMIT_EXCEEDED, message)
            if last or size // SEGMENT > body.size // SEGMENT:
                await self._update(fetch, claim_pb2.RESPONSE_STATE_CLAIMED, size)
            if data:
                await self._in_thread(body.append, data)
            if last:
                await self._commit(fetch)

    async def _commit(self, fetch: _Fetch) -> None:
        await self._in_thread(fetch.body.commit, fetch.head)
        try:
            await self._update(fetch, claim_pb2.RESPONSE_STATE_STORED)
        except CaissonError as error:
            if error.reason in (Reason.NOT_FOUND, Reason.PERMISSION_DENIED):
                # The scheduler may have collected the object before it was written.
                await self._in_thread(self._objects.delete, fetch.object_id)
            raise
        self._close(fetch)

    @asynccontextmanager
    async def _changing(self, fetch: _Fetch) -> AsyncIterator[None]:
        """A failure gives the claim up."""
        async with fetch.lock:
            if fetch.closed:
                raise _broken_off()
            try:
                yield
            except Exception:
                await self._give_up(fetch)
                raise
            finally:
                fetch.used = time.monotonic()
                fetch.lock.notify_all()

    async def _renew(self, fetch: _Fetch) -> None:
        """If the claim is lost, the write that next needs it fails."""
        with suppress(CaissonError):
            await self._update(fetch, claim_pb2.RESPONSE_STATE_CLAIMED)

    async def _abandon(self, fetch: _Fetch) -> None:
        with suppress(CaissonError):
            async with self._changing(fetch):
                await self._give_up(fetch)

    async def _give_up(self, fetch: _Fetch) -> None:
        with suppress(CaissonError):  # It lapses.
            await self._update(fetch, claim_pb2.RESPONSE_STATE_MISSING)
        self._close(fetch)
        if fetch.body.pieces:
            self._on_garbage()

    def _close(self, fetch: _Fetch) -> None:
        fetch.closed = True
        fetch.body.close()
        own = self._fetches[fetch.sandbox_id]
        del own[fetch.object_id]
        if not own:
            del self._fetches[fetch.sandbox_id]

    async def _update(
        self, fetch: _Fetch, state: claim_pb2.ResponseState.ValueType, size: int | None = None
    ) -> None:
        await self._claims.UpdateClaim(
            claim_pb2.UpdateClaimRequest(
                worker_id=self._worker_id,
                sandbox_id=fetch.sandbox_id,
                object_id=fetch.object_id,
                size_bytes=0 if size is None else len(fetch.head) + size,
                state=state,
            )
        )

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        async with self._threads:
            return await asyncio.to_thread(work, *arguments)
