"""The upstream connections of one guest connection. They are shared with no other."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from h2.errors import ErrorCodes

from caisson_lib.base.tasks import Tasks
from caisson_netgw.io.fair_share import FairShare
from caisson_netgw.io.stream import Stream
from caisson_netgw.policy.refusal import failed
from caisson_netgw.protocols.http1 import Http1Origin
from caisson_netgw.protocols.http2 import Http2Connection, Http2Origin
from caisson_netgw.protocols.syntax import BadMessage

_MAX_IDLE = 8
_SETTINGS_SECONDS = 60


class OriginPool:
    """An HTTP/2 guest gets HTTP/2 if the origin has it, and else a connection for each stream."""

    def __init__(
        self,
        dial: Callable[[], Awaitable[Stream | Http1Origin]],
        share: FairShare,
        tasks: Tasks,
        *,
        h2c: bool,
    ) -> None:
        self._dial = dial
        self._share = share
        self._tasks = tasks
        self._h2c = h2c
        self._idle: list[Http1Origin] = []
        self._http2: list[Http2Connection] = []
        self._http1_only = False
        self._dialling = asyncio.Lock()

    async def connect(self) -> None:
        """Sees to it that a connection is free."""
        if not (self._http1_only or self._free()):
            # One connection may turn out to serve all who wait.
            async with self._dialling:
                if not (self._http1_only or self._free()):
                    await self._add()
                    return
        if not self._free():
            await self._add()

    async def acquire(self) -> Http1Origin | Http2Origin:
        await self.connect()
        free = self._free()
        if isinstance(free, Http2Connection):
            return Http2Origin(free, b"http" if self._h2c else b"https")
        if not free:
            raise failed("The host closed the connection before a request was sent.")
        return self._idle.pop()

    def release(self, side: Http1Origin | Http2Origin) -> None:
        if isinstance(side, Http2Origin):
            side.close(ErrorCodes.CANCEL)
            self._retire_if_spent(side.connection)
        elif side.usable and len(self._idle) < _MAX_IDLE:
            self._idle.append(side)
        else:
            side.stream.close()

    def close(self) -> None:
        for side in self._idle:
            side.stream.close()
        for connection in self._http2:
            connection.transport.close()

    def _free(self) -> Http1Origin | Http2Connection | None:
        while self._idle:
            if self._idle[-1].usable:
                return self._idle[-1]
            self._idle.pop().stream.close()
        return next((connection for connection in self._http2 if connection.has_room), None)

    async def _add(self) -> None:
        stream = await self._dial()
        if isinstance(stream, Http1Origin) or not (self._h2c or stream.chose_http2):
            self._http1_only = True
            self._idle.append(stream if isinstance(stream, Http1Origin) else Http1Origin(stream))
            return
        for connection in self._http2:
            self._retire_if_spent(connection)
        connection = Http2Connection(stream, self._share, client=True)
        self._http2.append(connection)
        self._tasks.spawn(self._share.metered(self._run(connection)))
        with suppress(TimeoutError):
            async with asyncio.timeout(_SETTINGS_SECONDS):
                await connection.settled.wait()
        if not connection.settled.is_set() or not connection.has_room:
            stream.close()
            raise failed("The host did not take up HTTP/2.")

    async def _run(self, connection: Http2Connection) -> None:
        try:
            with suppress(OSError, BadMessage):
                await connection.run()
        finally:
            self._http2.remove(connection)
            connection.transport.close()

    def _retire_if_spent(self, connection: Http2Connection) -> None:
        spent = not connection.accepts_streams or len(self._http2) > _MAX_IDLE
        if spent and not connection.streams:
            connection.accepts_streams = False
            connection.transport.close()
