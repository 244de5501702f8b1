"""Passes bytes both ways between two streams."""

import asyncio
from collections.abc import Sequence

from caisson_netgw.io.stream import Stream
from caisson_netgw.sandbox.activity import NetworkActivity
from caisson_netgw.secrets.redact.filters import BodyFilter, through


async def join(
    guest: Stream, upstream: Stream, activity: NetworkActivity, inbound: Sequence[BodyFilter] = ()
) -> None:
    """Runs until both directions have ended, or one has failed."""

    async def pump(source: Stream, sink: Stream, filters: Sequence[BodyFilter]) -> None:
        while data := await source.read():
            activity.note_tunnelled()
            for step, piece in enumerate(through(filters, data)):
                if step:
                    await asyncio.sleep(0)
                if piece:
                    sink.send(piece)
                    await sink.drain()
        await sink.send_end()

    pumps = [
        asyncio.create_task(guest.share.metered(pump(guest, upstream, ()))),
        asyncio.create_task(guest.share.metered(pump(upstream, guest, inbound))),
    ]
    try:
        await asyncio.gather(*pumps)
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)


async def first_to_speak(guest: Stream, upstream: Stream) -> Stream:
    waits = [asyncio.create_task(stream.wait_ready()) for stream in (guest, upstream)]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
        await asyncio.wait(waits)
    return guest if guest.ready else upstream
