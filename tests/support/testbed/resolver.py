"""The testbed's name server. No answer may be cached."""

import itertools
from collections import Counter

import dns.exception
import dns.message
import dns.rcode
import dns.rrset

from tests.support.testbed import addresses


class Resolver:
    def __init__(self, listening):
        self.lookups = Counter()
        self._answers = {}
        self._published = {}
        for name, address in addresses.NAMES.items():
            self.point(name, [address])
        listening.udp(addresses.RESOLVER, 53, self._answer)
        listening.tcp(addresses.RESOLVER, 53, self._converse)

    def point(self, name, *answers):
        """Each answer is a list of addresses. Queries get them in turn, and then the last."""
        for kind in ("A", "AAAA"):
            turns = [[a for a in answer if (":" in a) == (kind == "AAAA")] for answer in answers]
            self._answers[name, kind] = itertools.chain(turns, itertools.repeat(turns[-1]))

    def publish(self, name, kind, *records):
        """Of any other type, in a zone file's form."""
        self._published[name, kind] = records

    def _answer(self, wire):
        try:
            query = dns.message.from_wire(wire, ignore_trailing=True)
            response = dns.message.make_response(query, recursion_available=True)
            (question,) = query.question
        except (dns.exception.DNSException, ValueError):
            return None
        labels = question.name.to_text(omit_final_dot=True).lower().split(".")
        above = (".".join(labels[start:]) for start in range(len(labels)))
        known = next((name for name in above if (name, "A") in self._answers), None)
        kind = question.rdtype.name
        self.lookups[known, kind] += 1
        if records := self._published.get((".".join(labels), kind)):
            response.answer.append(dns.rrset.from_text_list(question.name, 0, "IN", kind, records))
        elif not known:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif found := next(self._answers.get((known, kind), iter([])), None):
            response.answer.append(dns.rrset.from_text_list(question.name, 0, "IN", kind, found))
        return response.to_wire(want_shuffle=False)

    def _converse(self, connection):
        with connection.makefile("rb") as stream:
            while length := int.from_bytes(stream.read(2)):
                response = self._answer(stream.read(length)) or b""
                connection.sendall(len(response).to_bytes(2) + response)
