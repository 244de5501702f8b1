"""The bearer tokens that container registries have issued to one sandbox.

They are no credentials of the guest's own, since the requests that fetched them carried none. Only
the token endpoint that a registry itself names counts: any other page could be an attacker's file.
"""

import hashlib
import json
import re

from caisson_lib.policy import Host
from caisson_netgw.protocols.http import HttpRequest, HttpResponse

_KEPT = 1024
_REALM = re.compile(rb'Bearer +realm="https://([^/"]+)(/[^"?]*)"', re.IGNORECASE)


class RegistryLogins:
    def __init__(self) -> None:
        # Digests of endpoints' paths and of Authorization headers, each with its host.
        self._known: dict[bytes, None] = {}

    def note_challenge(self, host: Host, request: HttpRequest, response: HttpResponse) -> None:
        realm = _REALM.match(response.values.get(b"www-authenticate", b""))
        if response.status == 401 and realm and realm[1] == request.values.get(b"host"):
            self._note(host, realm[2])

    def is_token_request(self, host: Host, request: HttpRequest) -> bool:
        """Not one with a body, which could hold a login."""
        path = request.target.partition(b"?")[0]
        return request.method == b"GET" and not request.has_body and self._knows(host, path)

    def note_answer(self, host: Host, body: bytes) -> None:
        try:
            answer = json.loads(body.decode())
        except (ValueError, RecursionError):
            return
        for name in ("token", "access_token"):
            token = answer.get(name) if isinstance(answer, dict) else None
            if isinstance(token, str) and token.isascii():
                self._note(host, f"Bearer {token}".encode())

    def has_issued_token(self, host: Host, request: HttpRequest) -> bool:
        header = request.values.get(b"authorization", b"")
        return header.startswith(b"Bearer ") and self._knows(host, header)

    def _knows(self, host: Host, text: bytes) -> bool:
        return bool(self._known) and _key(host, text) in self._known

    def _note(self, host: Host, text: bytes) -> None:
        self._known.pop(key := _key(host, text), None)
        self._known[key] = None
        if len(self._known) > _KEPT:
            del self._known[next(iter(self._known))]


def _key(host: Host, text: bytes) -> bytes:
    return hashlib.sha256(b"%s %s" % (host.text.encode(), text)).digest()
