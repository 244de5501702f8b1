"""A connection to one Caisson, and the calls that are not about one sandbox."""

import functools
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Self

from caisson._async.audit import AsyncAudit
from caisson._async.builds import AsyncBuilds
from caisson._async.keys import AsyncKeys
from caisson._async.policies import AsyncPolicies
from caisson._async.queue import AsyncQueue
from caisson._async.quotas import AsyncQuotas
from caisson._async.recordings import AsyncRecordings
from caisson._async.scopes import AsyncScopes
from caisson._async.secrets import AsyncSecrets
from caisson._async.snapshots import AsyncSnapshots
from caisson._async.store import AsyncStore
from caisson._async.templates import AsyncTemplates
from caisson._async.transport import AsyncTransport
from caisson._async.volumes import AsyncVolumes
from caisson._async.workers import AsyncWorkers
from caisson._connection.endpoint import Endpoint, find_endpoint
from caisson._inputs import arguments
from caisson._model.convert import to_record
from caisson._model.units import Duration, seconds
from caisson.records import Event
from caisson_proto.api.v1 import sandbox_pb2


class AsyncClient:
    """Keeps connections to a server alive. One can be shared by all of a program.

    Args:
        url, api_key: By default CAISSON_URL and CAISSON_API_KEY, or else the local installation's.
        timeout: How long to wait for an answer. It does not limit commands or template builds.
        retry_for: How long to go on retrying while the server cannot be reached, or asks for a
            pause because of an API rate.
        ca_cert: The file of a private certificate authority. By default CAISSON_CA_CERT.
        allow_http: Sends the key to another host without TLS, as CAISSON_ALLOW_HTTP=1 does.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: Duration = 1800,
        retry_for: Duration = 120,
        ca_cert: str | os.PathLike[str] | None = None,
        allow_http: bool = False,
    ) -> None:
        self._transport = AsyncTransport(
            find_endpoint(url, api_key, ca_cert, allow_http),
            timeout=seconds(timeout) or None,
            retry_for=seconds(retry_for),
        )
        self.audit = AsyncAudit(self._transport)
        self.builds = AsyncBuilds(self._transport)
        self.keys = AsyncKeys(self._transport)
        self.policies = AsyncPolicies(self._transport)
        self.queue = AsyncQueue(self._transport)
        self.quotas = AsyncQuotas(self._transport)
        self.recordings = AsyncRecordings(self._transport)
        self.scopes = AsyncScopes(self._transport)
        self.secrets = AsyncSecrets(self._transport)
        self.snapshots = AsyncSnapshots(self._transport)
        self.store = AsyncStore(self._transport)
        self.templates = AsyncTemplates(self._transport)
        self.volumes = AsyncVolumes(self._transport)
        self.workers = AsyncWorkers(self._transport)

    @staticmethod
    def default() -> "AsyncClient":
        """The shared client for the server that the environment names now."""
        return _shared_client(find_endpoint())

    @property
    def url(self) -> str:
        return self._transport.endpoint.url

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"

    async def aclose(self) -> None:
        """Closes its connections. A later call opens new ones."""
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def events(
        self, sandbox_id: str | None = None, *, after: int = 0, follow: bool = False
    ) -> AsyncGenerator[Event, None]:
        """Yields changes to sandboxes, in order, from the event whose `sequence` follows `after`.

        With `follow`, it waits for new ones, and misses none when the server restarts.
        """
        request = sandbox_pb2.WatchEventsRequest(
            sandbox_id=sandbox_id or "",
            after=arguments.whole_number("after", after, 0, 2**63 - 1),
            follow=follow,
        )
        stream = self._transport.stream(request, sandbox_pb2.WatchEventsResponse, resumable=True)
        async with aclosing(stream) as replies:
            async for reply in replies:
                request.after = reply.event.sequence
                yield to_record(Event, reply.event)


@functools.lru_cache(maxsize=8)
def _shared_client(endpoint: Endpoint) -> AsyncClient:
    """One for each endpoint, which it finds again by itself."""
    return AsyncClient()
