"""Reads a guest's HTTP/1 reply."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

import h11

from caisson_api.frontends.ports.headers import bad_reply

_MAX_INTERIM_REPLIES = 8
_EVENTS_PER_BATCH = 256


class Reply:
    def __init__(self, connection: h11.Connection, read: Callable[[], Awaitable[bytes]]) -> None:
        self._connection = connection
        self._read = read

    async def head(self) -> h11.Response | h11.InformationalResponse:
        """The final one, or a switch of protocols that was asked for."""
        for _ in range(_MAX_INTERIM_REPLIES):
            while (event := self._parse()) is h11.NEED_DATA:
                if not (data := await self._read()):
                    raise bad_reply("it closed the connection")
                self._connection.receive_data(data)
            assert isinstance(event, h11.Response | h11.InformationalResponse)
            if event.status_code >= 200 or event.status_code == 101:
                return event
        raise bad_reply("it sent only interim replies")

    async def body(self) -> AsyncIterator[bytes]:
        """Joins the chunks that have arrived, so that tiny ones cost little further on."""
        while True:
            pieces = []
            for _ in range(_EVENTS_PER_BATCH):
                if not isinstance(event := self._parse(), h11.Data):
                    break
                pieces.append(event.data)
            if pieces:
                yield b"".join(pieces)
            if isinstance(event, h11.EndOfMessage):
                return
            if event is h11.NEED_DATA:
                self._connection.receive_data(await self._read())
            else:
                await asyncio.sleep(0)

    def _parse(self) -> object:
        try:
            return self._connection.next_event()
        except h11.RemoteProtocolError:
            # Not h11's words, which quote the guest's.
            raise bad_reply("it is malformed, too large in the head or cut short") from None
