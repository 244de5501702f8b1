"""Passes bytes both ways between two streams."""

import asyncio
from collections.abc import Sequence

from caisson_netgw.io.stream import Stream
from caisson_netgw.sandbox.activity import Use
from caisson_netgw.secrets.redact.filters import Filter, through


async def join(guest: Stream, upstream: Stream, use: Use, inbound: Sequence[Filter] = ()) -> None:
    """Runs until both directions have ended, or one has failed."""
    pumps = [
        asyncio.create_task(guest.share.metered(_pump(guest, upstream, use, ()))),
        asyncio.create_task(guest.share.metered(_pump(upstream, guest, use, inbound))),
    ]
    try:
        await asyncio.gather(*pumps)
    finally:
        for pump in pumps:
            pump.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)


async def _pump(source: Stream, sink: Stream, use: Use, filters: Sequence[Filter]) -> None:
    while data := await source.read():
        use.note_tunnelled()
        for step, piece in enumerate(through(filters, data)):
            if step:
                await asyncio.sleep(0)
            if piece:
                sink.send(piece)
                await sink.drain()
    await sink.send_end()


async def first_to_speak(guest: Stream, upstream: Stream) -> Stream:
    waits = [asyncio.create_task(stream.wait_ready()) for stream in (guest, upstream)]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
        await asyncio.wait(waits)
    return guest if guest.ready else upstream
