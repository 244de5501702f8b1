"""Says why a placeholder went out as it was. The host's own 401 would not."""

from collections.abc import Callable, Sequence

from caisson_netgw.policy.secret import PLACEHOLDER, PLACEHOLDER_SIZE, Secret
from caisson_netgw.protocols.http import HttpRequest, basic_login, lines

_IN_URL = "It was in the URL, at no place that the secret's --in-query or --in-path names."
_IN_HEADER = "It was in a header in which it is never replaced."
_IN_BODY = "It was in the body, where it is never replaced."

# Why the request may not carry a secret, if it may not.
Objection = Callable[[Secret], str | None]


def head_hint(outgoing: HttpRequest, secrets: Sequence[Secret], objection: Objection) -> str:
    if found := PLACEHOLDER.search(outgoing.target):
        return _hint(found[0], secrets, objection, _IN_URL)
    login = basic_login(outgoing.values.get(b"authorization"))
    if found := PLACEHOLDER.search(lines(outgoing.fields) + login):
        return _hint(found[0], secrets, objection, _IN_HEADER)
    return ""


class BodyWatch:
    """Gives one hint for a body, however that is cut."""

    def __init__(self, secrets: Sequence[Secret]) -> None:
        self._secrets = secrets
        self._tail: bytes | None = b"" if secrets else None

    def feed(self, data: bytes) -> str:
        if self._tail is None:
            return ""
        window = self._tail + data
        if found := PLACEHOLDER.search(window):
            self._tail = None
            return _hint(found[0], self._secrets, lambda _: None, _IN_BODY)
        self._tail = window[1 - PLACEHOLDER_SIZE :]
        return ""


def _hint(placeholder: bytes, secrets: Sequence[Secret], objection: Objection, place: str) -> str:
    for secret in secrets:
        if secret.placeholder == placeholder:
            why = objection(secret) or place
            return f"The placeholder of {secret.name} was not replaced. {why}"
    return "A placeholder was not replaced. It is not one of this sandbox's."
