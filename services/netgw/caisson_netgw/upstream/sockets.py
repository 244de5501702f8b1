"""Opens TCP connections from the worker."""

import asyncio
import os
import socket

from caisson_netgw.io.fair_share import FairShare
from caisson_netgw.io.stream import Stream

_KEEPALIVE_SECONDS = 60


async def open_named(host: str, port: int, share: FairShare) -> Stream:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, endpoint in found[:-1]:
        try:
            return await open_stream(family, endpoint, share)
        except OSError:
            continue
    return await open_stream(found[-1][0], found[-1][4], share)


async def open_stream(family: int, endpoint: tuple[object, ...], share: FairShare) -> Stream:
    connection = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        # Keeps a quiet stream alive through NAT, and notices a host that has gone.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        await _established(connection, endpoint)
        return Stream(connection, share, to_host=True)
    except BaseException:
        connection.close()
        raise


async def _established(connection: socket.socket, endpoint: tuple[object, ...]) -> None:
    """uvloop's sock_connect would send even a numeric address through getaddrinfo."""
    loop = asyncio.get_running_loop()
    try:
        connection.connect(endpoint)
    except BlockingIOError:
        writable = asyncio.Event()
        loop.add_writer(connection.fileno(), writable.set)
        try:
            await writable.wait()
        finally:
            loop.remove_writer(connection.fileno())
        if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code)) from None
