"""Any packet gets a sound reply or none, and no text of the guest's is looked up."""

import re
from contextlib import suppress
from ipaddress import IPv4Address

import dns.flags
import dns.message
import dns.rdata

from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.lookups import Lookups
from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.protocols.dns import MAX_DATAGRAM, DnsQuery
from caisson_proto.vault.v1.gateway_pb2 import GetRightsResponse
from caisson_proto.vault.v1.grant_pb2 import Grant

WORDS = [b"\xc0\x0c", b"\4_tcp", b"\x08_mongodb", b"\2db\4test\0", b"\0\x21\0\1", b"\1.", b"\1\\"]
SEEDS = [
    dns.message.make_query(name, kind, use_edns=0, id=1).to_wire()
    for name, kind in (
        ("Db.test", "A"),
        ("x.wild.test", "TXT"),
        ("_mongodb._tcp.db.test", "SRV"),
        (".".join(["a" * 60] * 4), "TXT"),
    )
]
FOUND = []

_GRANT = Grant(policy={"allow": [{"host": "tcp://db.test:27017"}, {"host": "*.wild.test"}]})
_LOOKUPS = Lookups(EffectivePolicy(_GRANT, GetRightsResponse()))
_MAY_GO_OUT = re.compile(r"(_[a-z-]{3,15}\._(tcp|udp|tls)\.)?db\.test")
_RECORDS = [dns.rdata.from_text("IN", "TXT", letter * 200) for letter in "ab"]


def check(packet):
    if not (query := DnsQuery.parse(packet)):
        return False
    (question,) = dns.message.from_wire(packet, question_only=True).question
    if host := query.host:
        assert host.text.encode().split(b".") == [each.lower() for each in question.name[:-1]]
        with suppress(Refusal):
            if _LOOKUPS.decide(host, service=query.type == "SRV"):
                assert _MAY_GO_OUT.fullmatch(host.text)
    replies = [query.answer(IPv4Address("198.18.0.1")), query.refuse(for_now=False)]
    if query.type == "TXT":
        replies.append(query.answer_with(_RECORDS, 1, MAX_DATAGRAM))
    for wire in replies:
        reply = dns.message.from_wire(wire)
        assert len(wire) <= MAX_DATAGRAM and reply.flags & dns.flags.QR
        assert (reply.id, reply.question) == (int.from_bytes(packet[:2]), [question])
    return True
