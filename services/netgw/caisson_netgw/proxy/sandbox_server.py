"""Serves the listeners of one sandbox's namespace."""

import asyncio
import errno
import logging
from contextlib import suppress
from ipaddress import IPv4Address

from caisson_netgw.io.stream import Stream
from caisson_netgw.io.token_bucket import TokenBucket
from caisson_netgw.namespaces.firewall import DNS_PORT
from caisson_netgw.namespaces.listeners import Listeners
from caisson_netgw.namespaces.refused_packets import refused_packets
from caisson_netgw.policy.refusal import Refusal, limited
from caisson_netgw.proxy.connection import GuestConnection
from caisson_netgw.proxy.dns_server import DnsServer
from caisson_netgw.sandbox.state import SandboxState
from caisson_proto.api.v1 import audit_pb2

log = logging.getLogger(__name__)

_THROTTLE_SECONDS = 0.05


class SandboxServer:
    def __init__(self, sandbox: SandboxState, listeners: Listeners) -> None:
        self.sandbox = sandbox
        self._listeners = listeners
        self._loop = asyncio.get_running_loop()
        self._dns = DnsServer(sandbox)
        self._connections: set[asyncio.Task[None]] = set()
        self._arrivals = TokenBucket(per_second=1000, burst=1000)
        self._throttled = False
        self._halted = False
        self._listening = False
        self._loop.add_reader(listeners.refusals.fileno(), self._note_refused_packets)
        sandbox.watcher.on_change = self._listen_if_able

    async def close(self) -> None:
        self.set_halted(True)
        self._loop.remove_reader(self._listeners.refusals.fileno())
        self.sandbox.watcher.close()
        self._listeners.close()
        if self._connections:
            await asyncio.wait(self._connections)
        self.sandbox.audit.summarise()

    def set_halted(self, halted: bool) -> None:
        self._halted = halted
        self._listen_if_able()
        if halted:
            for task in self._connections:
                task.cancel()

    def _listen_if_able(self) -> None:
        """While nothing listens, the kernel's queues hold what arrives."""
        able = not (self._throttled or self._halted or self.sandbox.watcher.waiting)
        streams, queries = self._listeners.streams.fileno(), self._listeners.queries.fileno()
        if able and not self._listening:
            self._loop.add_reader(streams, self._accept)
            self._loop.add_reader(queries, self._answer_query)
        elif self._listening and not able:
            self._loop.remove_reader(streams)
            self._loop.remove_reader(queries)
        self._listening = able

    def _throttle(self, throttled: bool = True) -> None:
        self._throttled = throttled
        self._listen_if_able()
        if throttled:
            self._loop.call_later(_THROTTLE_SECONDS, self._throttle, False)

    def _answer_query(self) -> None:
        if self._arrivals.take():
            self._dns.serve_datagram(self._listeners.queries)
        else:
            self._throttle()

    def _note_refused_packets(self) -> None:
        with suppress(OSError):
            for record in refused_packets(self._listeners.refusals.recv(8192)):
                self.sandbox.audit.note(record)

    def _accept(self) -> None:
        if not self._arrivals.take():
            return self._throttle()
        try:
            accepted, _ = self._listeners.streams.accept()
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ECONNABORTED):
                log.warning("cannot accept a connection", extra={"error": str(error)})
                self._throttle()
            return None
        address, port = accepted.getsockname()
        share = self.sandbox.share
        stream = Stream(accepted, share)
        if share.connections >= (most := self.sandbox.deps.settings.max_connections_per_sandbox):
            self.sandbox.audit.refuse(
                audit_pb2.AuditRecord(
                    kind=audit_pb2.AUDIT_KIND_CONNECTION, host=address, port=port
                ),
                limited("connection-cap", f"The sandbox has {most} connections open."),
            )
            return stream.close(reset=True)
        serving = share.metered(self._serve(stream, IPv4Address(address), port))
        task = self.sandbox.deps.tasks.spawn(serving)
        self._connections.add(task)
        share.connections += 1

        def release(task: asyncio.Task[None]) -> None:
            stream.close(reset=True)
            self._connections.discard(task)
            share.connections -= 1

        return task.add_done_callback(release)

    async def _serve(self, stream: Stream, address: IPv4Address, port: int) -> None:
        """Any other way out than the last line resets the connection."""
        with suppress(Refusal, OSError):
            if port == DNS_PORT:
                await self._dns.serve_stream(stream)
            else:
                await GuestConnection(self.sandbox, stream, address, port).serve()
            with suppress(OSError):
                await stream.linger()
            stream.close()
