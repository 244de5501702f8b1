"""What the test hosts received. Tests are judged by this, and not by what a guest reports."""

import time

# Of each connection. Only bulk transfers are longer.
_KEPT_BYTES = 256 * 1024


class Ledger:
    def __init__(self):
        self.requests = []
        self._received = []

    def record(self, address, data=b""):
        """Notes a packet or a decrypted stream, and gives a function that adds to it."""
        kept = bytearray(data)
        self._received.append((address, kept))
        return lambda more: kept.extend(more[: max(0, _KEPT_BYTES - len(kept))])

    def record_request(self, request):
        self.requests.append(request)
        # HTTP/2 compresses its headers, so the stream alone would not show them.
        self.record(request.address, request.text.encode("latin-1"))

    def received(self, at=None):
        return [data for address, data in list(self._received) if at in (None, address)]

    def saw(self, text, at=None):
        """Whether the text reached an address, or any, in whatever form of traffic."""
        return any(text.lower().encode() in data.lower() for data in self.received(at))

    def marked(self, marker):
        return [request for request in list(self.requests) if marker in request.text]


def eventually(condition, seconds=60):
    """Gives the condition's first true value, or its last false one."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return value
