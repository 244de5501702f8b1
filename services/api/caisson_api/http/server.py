"""Runs uvicorn as one part of the service."""

import asyncio
import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from ipaddress import IPv4Address, IPv6Address

import uvicorn
from starlette.types import ASGIApp

from caisson_api.http.protocol import HttpProtocol
from caisson_lib.settings.api import authority

# E2B's clients reuse a connection for 300 s, and some resend a call when it drops under them.
IDLE_SECONDS = 330
_BACKLOG = 2048


class _Server(uvicorn.Server):
    tls: ssl.SSLContext | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would give TLS 30 s to close, then drop what a slow client has yet to read."""
        await super().startup([])
        assert sockets
        server = await asyncio.get_running_loop().create_server(
            partial(HttpProtocol, self.config, self.server_state, {}),
            sock=sockets[0],
            backlog=_BACKLOG,
            ssl=self.tls,
            ssl_shutdown_timeout=IDLE_SECONDS if self.tls else None,
        )
        self.servers.append(server)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The service owns the signals."""
        yield


@asynccontextmanager
async def serve_http(
    app: ASGIApp, host: IPv4Address | IPv6Address, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[int]:
    """Serves until the block ends, and gives the port."""
    family = socket.AF_INET6 if host.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((str(host), port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SystemExit(
            f"Cannot listen on {authority(host, port)}: {os.strerror(error.errno or 0)}. "
            "Change api.host or api.port."
        ) from None
    config = uvicorn.Config(
        app,
        http=HttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=1,
        # Otherwise a request can inherit the caller and trace of an earlier one on its connection.
        reset_contextvars=True,
    )
    server = _Server(config)
    server.tls = tls
    with listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await serving
