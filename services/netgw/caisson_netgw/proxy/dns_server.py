"""Answers one sandbox's DNS, over UDP and TCP, whichever server it thinks that it asks."""

import asyncio
import socket
import time
from collections.abc import Coroutine
from contextlib import suppress
from secrets import token_hex
from typing import Any

from caisson_lib.policy import Decision, Host
from caisson_netgw.io.stream import Stream
from caisson_netgw.io.token_bucket import TokenBucket
from caisson_netgw.namespaces.listeners import IP_PKTINFO
from caisson_netgw.policy.lookups import Lookups
from caisson_netgw.policy.refusal import Refusal, blocked, denied, limited
from caisson_netgw.protocols.dns import MAX_DATAGRAM, MAX_MESSAGE, MAX_QUERY, DnsQuery
from caisson_netgw.sandbox.state import SandboxState
from caisson_proto.api.v1 import audit_pb2

_PKTINFO_SIZE = 12
_IDLE_SECONDS = 30
_BRIEF_SECONDS = 1
_LOOKED_UP = ("SRV", "TXT")
# A lookup ends within seconds, so this also bounds how many are under way.
_PER_SECOND = 5
_BURST = 100
_FOR_NOW = (audit_pb2.AUDIT_OUTCOME_FAILED, audit_pb2.AUDIT_OUTCOME_LIMITED)
_NOT_LOOKED_UP = (
    "The answer was left empty. SRV and TXT are looked up for a name that a rule spells out, or "
    "that tcp:// or * covers, but not for HTTP and not while replaying."
)


class DnsServer:
    def __init__(self, sandbox: SandboxState) -> None:
        self._sandbox = sandbox
        self._last = ("", "", 0.0)
        self._lookups: Lookups | None = None
        self._lookup_rate = TokenBucket(per_second=_PER_SECOND, burst=_BURST)

    def serve_datagram(self, listener: socket.socket) -> None:
        with suppress(OSError):
            packet, ancillary, _, guest = listener.recvmsg(
                MAX_QUERY, socket.CMSG_SPACE(_PKTINFO_SIZE)
            )
            # The reply must come from the address that was asked.
            source = (socket.SOL_IP, IP_PKTINFO, bytes(4) + ancillary[0][2][8:12] + bytes(4))

            async def send_later(lookup: Coroutine[Any, Any, bytes]) -> None:
                late = await lookup
                with suppress(OSError):
                    listener.sendmsg([late], [source], 0, guest)

            reply = self._reply(packet, MAX_DATAGRAM)
            if isinstance(reply, bytes):
                listener.sendmsg([reply], [source], 0, guest)
            elif reply:
                self._sandbox.deps.tasks.spawn(self._sandbox.share.metered(send_later(reply)))

    async def serve_stream(self, stream: Stream) -> None:
        data = b""
        while True:
            async with asyncio.timeout(_IDLE_SECONDS):
                while len(data) < (end := 2 + int.from_bytes(data[:2])):
                    if not (more := await stream.read()):
                        return
                    data += more
                stream.unread(data[end:])
                if not (reply := self._reply(data[2:end][:MAX_QUERY], MAX_MESSAGE)):
                    return
                if not isinstance(reply, bytes):
                    reply = await reply
                data = b""
                stream.send(len(reply).to_bytes(2) + reply)
                await stream.drain()

    def _reply(self, packet: bytes, limit: int) -> bytes | Coroutine[Any, Any, bytes] | None:
        """The reply, or what will give it once the worker's resolver has."""
        sandbox = self._sandbox
        record = audit_pb2.AuditRecord(kind=audit_pb2.AUDIT_KIND_DNS, trace_id=token_hex(16))
        if not (query := DnsQuery.parse(packet)):
            sandbox.audit.refuse(record, blocked("strict-dns", "It is not a plain DNS query."))
            return None
        host = query.host
        record.host = host.text if host else query.text[:256]
        is_lookup = query.type in _LOOKED_UP
        repeated = not is_lookup and self._is_same_lookup(query)
        try:
            if not host:
                raise blocked("strict-dns", "It is not a host name.")
            if is_lookup:
                record.method = query.type
                if decision := self._decide(query, host):
                    record.rule = decision.rule[:512]
                    self._admit_lookup()
                    return self._look_up(query, host, record, limit)
                sandbox.audit.refuse(record, denied(_NOT_LOOKED_UP))
                return query.answer_with([], 0, limit)
            decision = sandbox.policy.name(host)
        except Refusal as refusal:
            if not repeated:
                sandbox.audit.refuse(record, refusal)
            return query.refuse(for_now=refusal.outcome in _FOR_NOW)
        if not repeated:
            record.outcome, record.rule = audit_pb2.AUDIT_OUTCOME_ALLOWED, decision.rule[:512]
            sandbox.audit.note(record)
        return query.answer(sandbox.fake_ip(host))

    def _decide(self, query: DnsQuery, host: Host) -> Decision | None:
        if not self._lookups or self._lookups.policy is not self._sandbox.policy:
            self._lookups = Lookups(self._sandbox.policy)
        return self._lookups.decide(host, service=query.type == "SRV")

    def _admit_lookup(self) -> None:
        if not self._lookup_rate.take():
            raise limited(
                "lookup-cap", f"A sandbox has {_PER_SECOND} SRV and TXT lookups a second."
            )

    async def _look_up(
        self, query: DnsQuery, host: Host, record: audit_pb2.AuditRecord, limit: int
    ) -> bytes:
        """Only the name, in lower case, and the type go out. The rest might carry data."""
        sandbox = self._sandbox
        try:
            await sandbox.audit.allow(record)
            if not self._decide(query, host):
                raise denied(_NOT_LOOKED_UP)
            ttl, records = await self._records(host, query.type)
        except Refusal as refusal:
            sandbox.audit.refuse(record, refusal)
            return query.refuse(for_now=refusal.outcome in _FOR_NOW)
        return query.answer_with(records, ttl, limit)

    async def _records(self, host: Host, kind: str) -> tuple[int, list[Any]]:
        """With no public DNS no answer may come, and Go's gRPC waits for one before it connects."""
        deps = self._sandbox.deps
        resolver = deps.dialer.resolver
        behind_proxy = deps.settings.upstream_proxy.get_secret_value()
        if not (behind_proxy and await resolver.only_proxy_resolves(host)):
            return await resolver.records(host.text, kind)
        with suppress(TimeoutError, Refusal):
            async with asyncio.timeout(_BRIEF_SECONDS):
                return await resolver.records(host.text, kind)
        return 0, []

    def _is_same_lookup(self, query: DnsQuery) -> bool:
        """One lookup asks for A and for AAAA, and makes one record."""
        text, kind, when = self._last
        now = time.monotonic()
        if query.text == text and query.type != kind and now - when < 1:
            return True
        self._last = (query.text, query.type, now)
        return False
