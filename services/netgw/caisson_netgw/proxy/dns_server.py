"""Answers one sandbox's DNS, over UDP and TCP, whichever server it thinks that it asks."""

import asyncio
import socket
import time
from contextlib import suppress
from secrets import token_hex

from caisson_netgw.io.stream import Stream
from caisson_netgw.namespaces.listeners import IP_PKTINFO
from caisson_netgw.policy.refusal import Refusal, blocked
from caisson_netgw.protocols.dns import MAX_QUERY, DnsQuery
from caisson_netgw.sandbox.state import SandboxState
from caisson_proto.api.v1 import audit_pb2

_PKTINFO_SIZE = 12
_IDLE_SECONDS = 30


class DnsServer:
    def __init__(self, sandbox: SandboxState) -> None:
        self._sandbox = sandbox
        self._last = ("", 0, 0.0)

    def serve_datagram(self, listener: socket.socket) -> None:
        with suppress(OSError):
            packet, ancillary, _, guest = listener.recvmsg(
                MAX_QUERY, socket.CMSG_SPACE(_PKTINFO_SIZE)
            )
            if reply := self._reply(packet):
                # The reply must come from the address that was asked.
                asked = ancillary[0][2][8:12]
                source = (socket.SOL_IP, IP_PKTINFO, bytes(4) + asked + bytes(4))
                listener.sendmsg([reply], [source], 0, guest)

    async def serve_stream(self, stream: Stream) -> None:
        data = b""
        while True:
            async with asyncio.timeout(_IDLE_SECONDS):
                while len(data) < (end := 2 + int.from_bytes(data[:2])):
                    if not (more := await stream.read()):
                        return
                    data += more
                stream.unread(data[end:])
                if not (reply := self._reply(data[2:end][:MAX_QUERY])):
                    return
                data = b""
                stream.send(len(reply).to_bytes(2) + reply)
                await stream.drain()

    def _reply(self, packet: bytes) -> bytes | None:
        sandbox = self._sandbox
        record = audit_pb2.AuditRecord(kind=audit_pb2.AUDIT_KIND_DNS, trace_id=token_hex(16))
        if not (query := DnsQuery.parse(packet)):
            sandbox.audit.refuse(record, blocked("strict-dns", "It is not a plain DNS query."))
            return None
        host = query.host
        record.host = host.text if host else query.text[:256]
        repeated = self._is_same_lookup(query)
        try:
            if not host:
                raise blocked("strict-dns", "It is not a host name.")
            decision = sandbox.policy.name(host)
        except Refusal as refusal:
            if not repeated:
                sandbox.audit.refuse(record, refusal)
            return query.refuse(for_now=refusal.outcome == audit_pb2.AUDIT_OUTCOME_FAILED)
        if not repeated:
            record.outcome, record.rule = audit_pb2.AUDIT_OUTCOME_ALLOWED, decision.rule[:512]
            sandbox.audit.note(record)
        return query.answer(sandbox.fake_ip(host))

    def _is_same_lookup(self, query: DnsQuery) -> bool:
        """One lookup asks for A and for AAAA, and makes one record."""
        text, kind, when = self._last
        now = time.monotonic()
        if query.text == text and query.type != kind and now - when < 1:
            return True
        self._last = (query.text, query.type, now)
        return False
