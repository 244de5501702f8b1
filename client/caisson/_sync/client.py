# Generated from _async/client.py by tools/sync_sdk.py. Do not edit.
"""A connection to one Caisson, and the calls that are not about one sandbox."""

import functools
import os
from collections.abc import Generator
from contextlib import closing
from typing import Self

from caisson._connection.endpoint import Endpoint, find_endpoint
from caisson._inputs import arguments
from caisson._model.convert import to_record
from caisson._model.units import Duration, seconds
from caisson._sync.audit import Audit
from caisson._sync.builds import Builds
from caisson._sync.keys import Keys
from caisson._sync.policies import Policies
from caisson._sync.queue import Queue
from caisson._sync.quotas import Quotas
from caisson._sync.recordings import Recordings
from caisson._sync.scopes import Scopes
from caisson._sync.secrets import Secrets
from caisson._sync.snapshots import Snapshots
from caisson._sync.store import Store
from caisson._sync.templates import Templates
from caisson._sync.transport import Transport
from caisson._sync.volumes import Volumes
from caisson._sync.workers import Workers
from caisson.records import Event
from caisson_proto.api.v1 import sandbox_pb2


class Client:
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
        self._transport = Transport(
            find_endpoint(url, api_key, ca_cert, allow_http),
            timeout=seconds(timeout) or None,
            retry_for=seconds(retry_for),
        )
        self.audit = Audit(self._transport)
        self.builds = Builds(self._transport)
        self.keys = Keys(self._transport)
        self.policies = Policies(self._transport)
        self.queue = Queue(self._transport)
        self.quotas = Quotas(self._transport)
        self.recordings = Recordings(self._transport)
        self.scopes = Scopes(self._transport)
        self.secrets = Secrets(self._transport)
        self.snapshots = Snapshots(self._transport)
        self.store = Store(self._transport)
        self.templates = Templates(self._transport)
        self.volumes = Volumes(self._transport)
        self.workers = Workers(self._transport)

    @staticmethod
    def default() -> "Client":
        """The shared client for the server that the environment names now."""
        return _shared_client(find_endpoint())

    @property
    def url(self) -> str:
        return self._transport.endpoint.url

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"

    def close(self) -> None:
        """Closes its connections. A later call opens new ones."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def events(
        self, sandbox_id: str | None = None, *, after: int = 0, follow: bool = False
    ) -> Generator[Event, None]:
        """Yields changes to sandboxes, in order, from the event whose `sequence` follows `after`.

        With `follow`, it waits for new ones, and misses none when the server restarts.
        """
        request = sandbox_pb2.WatchEventsRequest(
            sandbox_id=sandbox_id or "",
            after=arguments.whole_number("after", after, 0, 2**63 - 1),
            follow=follow,
        )
        stream = self._transport.stream(request, sandbox_pb2.WatchEventsResponse, resumable=True)
        with closing(stream) as replies:
            for reply in replies:
                request.after = reply.event.sequence
                yield to_record(Event, reply.event)


@functools.lru_cache(maxsize=8)
def _shared_client(endpoint: Endpoint) -> Client:
    """One for each endpoint, which it finds again by itself."""
    return Client()
