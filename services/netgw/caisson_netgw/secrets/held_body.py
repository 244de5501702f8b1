"""Bodies that must be read before they can be sent on, within a bound for each sandbox."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from caisson_netgw.policy.refusal import blocked, limited, malformed
from caisson_netgw.protocols.http import GuestSide, HttpRequest, HttpResponse
from caisson_netgw.protocols.syntax import BadMessage

# Lambda takes a function of 50 MB, in base64.
MAX_HELD_BYTES = 80 << 20
_RULE = "held-body-cap"
_SLICE = 64 << 10


class Hold:
    """One request's part of the bound."""

    def __init__(self, budget: "BodyBudget") -> None:
        self.size = 0
        self._budget = budget

    def resize(self, size: int) -> None:
        if size > MAX_HELD_BYTES:
            raise blocked(_RULE, "The gateway would have to hold over 80 MiB of this body.", 413)
        if self._budget.held + size - self.size > MAX_HELD_BYTES:
            raise limited(_RULE, "The gateway holds 80 MiB of the sandbox's bodies already.")
        self._budget.held += size - self.size
        self.size = size


class BodyBudget:
    def __init__(self) -> None:
        self.held = 0

    @contextmanager
    def hold(self) -> Iterator[Hold]:
        hold = Hold(self)
        try:
            yield hold
        finally:
            self.held -= hold.size


async def read_body(
    guest: GuestSide,
    request: HttpRequest,
    hold: Hold,
    see: Callable[[bytes], object] = lambda _: None,
) -> bytearray:
    body = bytearray()
    hold.resize(request.length or 0)
    if b"100-continue" in request.tokens(b"expect"):
        request.drop(b"expect")
        if request.version != b"1.0":
            guest.respond(HttpResponse(100, b" Continue", b"1.1", []))
            await guest.drain()
    try:
        while request.has_body and (data := await guest.read()):
            hold.resize(max(hold.size, len(body) + len(data)))
            see(data)
            body += data
    except BadMessage as error:
        raise malformed(f"The request {error}.") from None
    return body


def slices(data: bytearray) -> Iterator[bytes]:
    return (bytes(data[at : at + _SLICE]) for at in range(0, len(data), _SLICE))
