# Generated from _async/ports.py by tools/sync_sdk.py. Do not edit.
"""The servers in a sandbox."""

import logging
import math
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any

import httpx

from caisson._connection import tls
from caisson._inputs import arguments
from caisson._model.convert import to_record
from caisson._model.units import Duration, seconds
from caisson._sync import runtime
from caisson._sync.transport import SandboxResource
from caisson.errors import CaissonError
from caisson.records import Link, PortAccess
from caisson_proto.api.v1 import port_pb2 as pb

log = logging.getLogger("caisson")


class Ports(SandboxResource):
    """`box.ports`. A server may listen on the sandbox's loopback. Traffic wakes the sandbox."""

    def access(self, port: int, *, link_lifetime: Duration = "1h") -> PortAccess:
        """The URL of a web server, its token, and a new link that opens it in a browser."""
        lifetime = math.ceil(seconds(link_lifetime))
        request = pb.GetPortAccessRequest(
            sandbox_id=self._id,
            port=arguments.whole_number("port", port, 1, 65535),
            link_seconds=arguments.whole_number("link_lifetime", lifetime, 1, 30 * 86400),
        )
        return to_record(PortAccess, self._transport.call(request, pb.GetPortAccessResponse))

    def token(self) -> str:
        """The token that opens every port. Unlike `access`, it makes no link."""
        request = pb.GetPortAccessRequest(sandbox_id=self._id, port=80, no_link=True)
        return (self._transport.call(request, pb.GetPortAccessResponse)).token

    def links(self) -> list[Link]:
        """The links that have not expired, newest first."""
        request = pb.ListLinksRequest(sandbox_id=self._id)
        found = self._transport.collect(request, pb.ListLinksResponse)
        return [to_record(Link, each) for each in found]

    def revoke(self, link: str | Link) -> Link:
        """Ends one link, with its cookies and connections. It takes the link or its id."""
        request = pb.RevokeLinkRequest(
            sandbox_id=self._id, link=link.id if isinstance(link, Link) else link
        )
        reply = self._transport.call(request, pb.RevokeLinkResponse, repeatable=True)
        return to_record(Link, reply.link)

    def http(self, port: int, **options: Any) -> httpx.Client:
        """An httpx client for a web server, which needs no DNS and carries no cookies.

        `options` go to httpx. Close it when you are done.
        """
        endpoint = self._transport.endpoint
        defaults: dict[str, Any] = {"timeout": 60, "trust_env": not endpoint.is_local}
        if endpoint.has_tls:
            defaults["verify"] = tls.tls_context(endpoint)
        naming = tls.extensions(endpoint)
        routing = {
            "Caisson-Sandbox-Id": self._id,
            "Caisson-Sandbox-Port": str(arguments.whole_number("port", port, 1, 65535)),
            "Caisson-Port-Token": self.token(),
        }
        client = httpx.Client(base_url=endpoint.url, **defaults | options)
        base = client.base_url

        def route(request: httpx.Request) -> None:
            # Not as default headers, which a guest's redirect would carry to any host.
            if (request.url.scheme, request.url.netloc) == (base.scheme, base.netloc):
                request.headers.update(routing)
                request.extensions = {**request.extensions, **naming}
            else:
                for name in routing:
                    request.headers.pop(name, None)
                request.extensions = {
                    key: value for key, value in request.extensions.items() if key not in naming
                }

        client.event_hooks["request"].insert(0, route)
        return client

    @contextmanager
    def forward(
        self,
        port: int,
        *,
        local_port: int = 0,
        bind: str = "127.0.0.1",
        on_error: Callable[[CaissonError], object] = log.warning,
    ) -> Generator[tuple[str, int], None]:
        """Listens here during the block, and gives the address. It carries any TCP protocol.

        A connection that fails is reset, and `on_error` is told why, on another thread.
        """
        from caisson._connection.forward import Forwarder

        arguments.whole_number("port", port, 1, 65535)
        arguments.whole_number("local_port", local_port, 0, 65535)
        endpoint = self._transport.endpoint
        forwarder = Forwarder(endpoint, self._id, port, (bind, local_port), on_error)
        try:
            yield forwarder.address
        finally:
            runtime.blocking(forwarder.close)
