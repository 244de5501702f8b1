"""The program that speaks TLS and HTTP to one registry or mirror, over sockets from the vmm."""

import re
import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import anyio.abc
import httpcore
from httpcore._backends.anyio import AnyIOStream

from caisson_lib.base.system_roots import hashed_roots
from caisson_proto.api.v1.build_pb2 import RegistryLogin
from caisson_vmm.builds.confined.channel import Message
from caisson_vmm.builds.confined.serve import Call, Refusal
from caisson_vmm.builds.oci.endpoint import Endpoint
from caisson_vmm.builds.oci.exchange import body_start
from caisson_vmm.builds.oci.reference import DIGEST
from caisson_vmm.builds.oci.retries import PullError
from caisson_vmm.model.errors import BuildError

_CALL: ContextVar[Call] = ContextVar("call")


class _Network(httpcore.AsyncNetworkBackend):
    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        """If the vmm cannot connect, or will not, it ends the call."""
        call = _CALL.get()
        await call.send(Message({"connect": host, "port": port}))
        connected = socket.socket(fileno=(await call.answers.get()).descriptor)
        try:
            return AnyIOStream(await anyio.abc.SocketStream.from_socket(connected))
        except (OSError, ValueError) as error:  # It was reset at once.
            connected.close()
            raise httpcore.ConnectError(error) from None


def _context(more_roots: str) -> ssl.SSLContext:
    context, system = ssl.create_default_context(), ssl.get_default_verify_paths()
    # OpenSSL would read a folder's roots only when it needs them. Most are in the bundle too.
    bundle = Path(system.cafile).read_bytes() if system.cafile else b""
    for path in hashed_roots():
        with suppress(OSError):
            if path.read_bytes().strip() not in bundle:
                context.load_verify_locations(path)
    if more_roots:
        context.load_verify_locations(more_roots)
    return context


class Requests:
    def __init__(self, more_roots: str) -> None:
        self._pool = httpcore.AsyncConnectionPool(_context(more_roots), network_backend=_Network())
        self._endpoints: dict[tuple[str, str], Endpoint] = {}

    def _endpoint(self, asked: dict[str, Any]) -> Endpoint:
        if (key := (asked["host"], asked["repository"])) not in self._endpoints:
            login = asked["login"] and RegistryLogin(**asked["login"])
            self._endpoints[key] = Endpoint(self._pool, *key, login, asked["for"])
        return self._endpoints[key]

    async def request(self, call: Call, request: Message) -> None:
        """Answers with what matters of the head, and then with the body."""
        _CALL.set(call)
        asked = request.fields
        arguments = (asked[name] for name in ("method", "path", "what", "headers"))
        try:
            async with self._endpoint(asked).request(*arguments) as reply:
                digest = reply.header("docker-content-digest")
                head = {
                    "host": reply.host,
                    "digest": digest if re.fullmatch(DIGEST, digest) else "",
                    "start": body_start(reply.status, reply.header("content-range")),
                }
                await call.send(Message(head))
                async for chunk in reply.response.aiter_stream():
                    await call.send(Message(data=chunk))
        except PullError as error:
            more = {"transient": error.transient, "status": error.status, "wait": error.wait}
            raise Refusal(error.message, **more) from None
        except BuildError as error:
            raise Refusal(error.message) from None
