"""DNS queries and their replies, without I/O."""

from collections.abc import Sequence
from ipaddress import IPv4Address

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdata
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from caisson_lib.policy import Host, PolicyError, parse_host

MAX_QUERY = 1232
# Of a reply. Replies offer no EDNS, so a longer one is cut, and the guest asks again over TCP.
MAX_DATAGRAM = 512
MAX_MESSAGE = 65535
_TTL_SECONDS = 10


class DnsQuery:
    def __init__(self, message: dns.message.Message) -> None:
        self._message = message
        self._question = message.question[0]
        self.type = dns.rdatatype.to_text(self._question.rdtype)
        # With odd bytes escaped, which also keeps them from passing for a host name.
        self.text = self._question.name.to_text(omit_final_dot=True)

    @classmethod
    def parse(cls, packet: bytes) -> "DnsQuery | None":
        """None for anything but one question about the internet."""
        if packet[4:6] != b"\0\1":
            return None
        try:
            message = dns.message.from_wire(packet, question_only=True)
        except dns.exception.DNSException:
            return None
        if message.flags & dns.flags.QR or message.opcode() != dns.opcode.QUERY:
            return None
        return cls(message) if message.question[0].rdclass == dns.rdataclass.IN else None

    @property
    def host(self) -> Host | None:
        try:
            return parse_host(self.text)
        except PolicyError:
            return None

    def answer(self, address: IPv4Address) -> bytes:
        """A question of any type but A gets an empty answer."""
        reply = self._reply()
        if self.type == "A":
            name = self._question.name
            reply.answer.append(dns.rrset.from_text(name, _TTL_SECONDS, "IN", "A", str(address)))
        return reply.to_wire()

    def answer_with(self, records: Sequence[dns.rdata.Rdata], ttl: int, limit: int) -> bytes:
        reply = self._reply()
        if records:
            reply.answer.append(dns.rrset.from_rdata_list(self._question.name, ttl, records))
        return reply.to_wire(max_size=limit, prefer_truncation=True)

    def refuse(self, *, for_now: bool) -> bytes:
        reply = self._reply()
        reply.set_rcode(dns.rcode.SERVFAIL if for_now else dns.rcode.NXDOMAIN)
        return reply.to_wire()

    def _reply(self) -> dns.message.Message:
        return dns.message.make_response(self._message, recursion_available=True)
