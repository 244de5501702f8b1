"""Takes requests from a guest's connection, and runs an exchange for each."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from h2.errors import ErrorCodes

from caisson_netgw.io.stream import Stream
from caisson_netgw.policy.refusal import limited, malformed
from caisson_netgw.protocols import http2_heads
from caisson_netgw.protocols.http import GuestSide
from caisson_netgw.protocols.http1 import Http1Guest, NoResponse
from caisson_netgw.protocols.http2 import Http2Connection, Http2Guest, StreamReset
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.proxy import replies
from caisson_netgw.proxy.exchange import ProxiedRequest
from caisson_netgw.proxy.session import HttpSession

_IDLE_SECONDS = 600
_HALF_CLOSED_SECONDS = 5


async def serve_http(session: HttpSession, stream: Stream) -> None:
    with session.sandbox.enforcing(session.check, session.record), closing(session.origins):
        async with session.tasks:
            await (_serve_http2 if session.http2 else _serve_http1)(session, stream)


async def _refuse_unreadable(session: HttpSession, guest: GuestSide, error: BadMessage) -> None:
    refusal = malformed(f"The request {error}.")
    session.sandbox.audit.refuse(session.record, refusal)
    await replies.refuse(guest, None, refusal)


async def _serve_http1(session: HttpSession, stream: Stream) -> None:
    guest = Http1Guest(stream)
    with _ended_once_abandoned(stream), _ended_once_idle(session, guest), suppress(NoResponse):
        while guest.reusable and guest.between_messages:
            try:
                request = await guest.next_request()
            except TimeoutError:
                return
            except BadMessage as error:
                await _refuse_unreadable(session, guest, error)
                return
            if request:
                await ProxiedRequest(session, guest, request).run()


@contextmanager
def _ended_once_idle(session: HttpSession, guest: Http1Guest) -> Iterator[None]:
    """One timer for the connection, as one for each request would cost more than parsing it."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def check(requests_before: int | None) -> None:
        nonlocal timer
        requests = session.requests if guest.awaits_request else None
        if requests is not None and requests == requests_before:
            guest.stream.interrupt(TimeoutError())
        else:
            timer = loop.call_later(_IDLE_SECONDS, check, requests)

    timer = loop.call_later(_IDLE_SECONDS, check, 0)
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def _ended_once_abandoned(stream: Stream) -> Iterator[None]:
    """A guest that stops sending may still be listening, so it has as long as replies flow."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    timer: asyncio.TimerHandle | None = None

    def check(sent_before: int = -1, quiet_seconds: int = 0) -> None:
        nonlocal timer
        flowing = stream.bytes_sent != sent_before or stream.backlog
        quiet_seconds = 0 if flowing else quiet_seconds + 1
        if quiet_seconds < _HALF_CLOSED_SECONDS:
            timer = loop.call_later(1, check, stream.bytes_sent, quiet_seconds)
        elif task:
            task.cancel()

    stream.on_end = check
    if stream.ended:
        check()
    try:
        yield
    finally:
        stream.on_end = None
        if timer:
            timer.cancel()


async def _serve_http2(session: HttpSession, stream: Stream) -> None:
    sandbox, share = session.sandbox, session.sandbox.share
    connection = Http2Connection(stream, share, client=False)

    def on_request(stream_id: int, headers: http2_heads.Headers, ended: bool) -> None:
        if share.streams >= (most := sandbox.deps.settings.max_connections_per_sandbox):
            refusal = limited("stream-cap", f"The sandbox has {most} HTTP/2 streams open.")
            sandbox.audit.refuse(session.record, refusal)
            connection.reset(stream_id, ErrorCodes.REFUSED_STREAM)
            return
        guest = Http2Guest(connection, stream_id)
        task = session.tasks.spawn(share.metered(_serve_stream(session, guest, headers, ended)))
        guest.on_abort = task.cancel
        share.streams += 1

        def release(task: asyncio.Task[int]) -> None:
            share.streams -= 1
            broken = task.cancelled() or task.exception()
            guest.close(ErrorCodes.CANCEL if broken else task.result())

        task.add_done_callback(release)

    connection.on_request = on_request
    try:
        await connection.run()
    except BadMessage as error:
        sandbox.audit.refuse(session.record, malformed(f"The guest {error}."))


async def _serve_stream(
    session: HttpSession, guest: Http2Guest, headers: http2_heads.Headers, ended: bool
) -> int:
    """Returns the code to reset the stream with, if it is still open."""
    try:
        try:
            scheme = session.record.protocol.encode()
            request = http2_heads.to_request(headers, scheme, ended=ended)
        except BadMessage as error:
            await _refuse_unreadable(session, guest, error)
        else:
            await ProxiedRequest(session, guest, request).run()
    except StreamReset as reset:
        return reset.code or ErrorCodes.INTERNAL_ERROR
    except OSError:
        return ErrorCodes.INTERNAL_ERROR
    return ErrorCodes.NO_ERROR
