"""The upstream connections of one guest connection. They are shared with no other."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from h2.errors import ErrorCodes

from caisson_lib.base.tasks import Tasks
from caisson_netgw.io.fair_share import Share
from caisson_netgw.io.stream import Stream
from caisson_netgw.policy.refusal import failed
from caisson_netgw.protocols.http1 import Http1Origin
from caisson_netgw.protocols.http2 import Http2Origin
from caisson_netgw.protocols.http2_connection import Link
from caisson_netgw.protocols.syntax import BadMessage

_MAX_IDLE = 8
_SETTINGS_SECONDS = 60


class Origin:
    """An HTTP/2 guest gets HTTP/2 if the origin has it, and else a connection for each stream."""

    def __init__(
        self,
        dial: Callable[[], Awaitable[Stream | Http1Origin]],
        share: Share,
        tasks: Tasks,
        *,
        h2c: bool,
    ) -> None:
        self._dial = dial
        self._share = share
        self._tasks = tasks
        self._h2c = h2c
        self._idle: list[Http1Origin] = []
        self._links: list[Link] = []
        self._speaks_http1 = False
        self._dialling = asyncio.Lock()

    async def connect(self) -> None:
        """Sees to it that a connection is free."""
        if self._free():
            return
        if not self._speaks_http1:
            # One connection may turn out to serve all who wait.
            async with self._dialling:
                if self._free():
                    return
                if not self._speaks_http1:
                    await self._add()
                    return
        await self._add()

    async def take(self) -> Http1Origin | Http2Origin:
        await self.connect()
        free = self._free()
        if isinstance(free, Link):
            return Http2Origin(free, b"http" if self._h2c else b"https")
        if not free:
            raise failed("The host closed the connection before a request was sent.")
        return self._idle.pop()

    def give_back(self, side: Http1Origin | Http2Origin) -> None:
        if isinstance(side, Http2Origin):
            side.close(ErrorCodes.CANCEL)
            self._retire_if_spent(side.link)
        elif side.usable and len(self._idle) < _MAX_IDLE:
            self._idle.append(side)
        else:
            side.stream.close()

    def close(self) -> None:
        for side in self._idle:
            side.stream.close()
        for link in self._links:
            link.stream.close()

    def _free(self) -> Http1Origin | Link | None:
        while self._idle:
            if self._idle[-1].usable:
                return self._idle[-1]
            self._idle.pop().stream.close()
        return next((link for link in self._links if link.has_room), None)

    async def _add(self) -> None:
        stream = await self._dial()
        if isinstance(stream, Http1Origin) or not (self._h2c or stream.chose_http2):
            self._speaks_http1 = True
            self._idle.append(stream if isinstance(stream, Http1Origin) else Http1Origin(stream))
            return
        for link in self._links:
            self._retire_if_spent(link)
        link = Link(stream, self._share, client=True)
        self._links.append(link)
        self._tasks.spawn(self._share.metered(self._run(link)))
        with suppress(TimeoutError):
            async with asyncio.timeout(_SETTINGS_SECONDS):
                await link.settled.wait()
        if not link.settled.is_set() or not link.has_room:
            stream.close()
            raise failed("The host did not take up HTTP/2.")

    async def _run(self, link: Link) -> None:
        try:
            with suppress(OSError, BadMessage):
                await link.run()
        finally:
            self._links.remove(link)
            link.stream.close()

    def _retire_if_spent(self, link: Link) -> None:
        if not link.channels and (not link.accepts_streams or len(self._links) > _MAX_IDLE):
            link.accepts_streams = False
            link.stream.close()
