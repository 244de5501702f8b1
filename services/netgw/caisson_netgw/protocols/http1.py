"""The two sides of an HTTP/1.1 connection."""

from caisson_netgw.io.stream import Stream
from caisson_netgw.protocols import syntax
from caisson_netgw.protocols.http import Field, Head, HttpRequest, HttpResponse, lines
from caisson_netgw.protocols.syntax import BadMessage


class _Connection:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._framing: syntax.Framing = syntax.FixedLength(0)
        self._unsent = b""
        self._chunking = False
        self._owed: int | None = None
        self._finished = True

    @property
    def ready(self) -> bool:
        return self._framing.done or self.stream.ready

    @property
    def trailers(self) -> list[Field]:
        return self._framing.trailers

    @property
    def between_messages(self) -> bool:
        return self._framing.done and self._finished

    async def read(self) -> bytes:
        while not self._framing.done:
            body, rest = self._framing.feed(await self.stream.read())
            if rest:
                self.stream.unread(rest)
            if body:
                return body
        return b""

    def flush(self) -> None:
        if self._unsent:
            self._send(b"")

    async def drain(self) -> None:
        self.flush()
        await self.stream.drain()

    async def write(self, data: bytes) -> None:
        if self._chunking:
            data = b"%x\r\n%s\r\n" % (len(data), data)
        elif self._owed is not None:
            self._owed -= len(data)
            if self._owed < 0:
                raise BadMessage("is longer than its Content-Length")
        self._send(data)
        await self.stream.drain()

    async def finish(self, trailers: list[Field]) -> None:
        if self._owed:
            raise BadMessage("ends before its Content-Length")
        if self._chunking:
            self._send(b"0\r\n%s\r\n" % lines(trailers))
        await self.drain()
        self._finished = True

    def _send(self, data: bytes) -> None:
        data, self._unsent = self._unsent + data, b""
        self.stream.send(data)

    def _begin(self, head: Head, *, may_chunk: bool) -> None:
        self._finished = False
        self._owed = head.length if head.has_body else 0
        self._chunking = self._owed is None and may_chunk
        if self._chunking and b"transfer-encoding" not in head.values:
            head.put(b"Transfer-Encoding", b"chunked")

    async def _read_head(self) -> bytes:
        """Returns nothing if the connection ends first."""
        data = await self.stream.read()
        end = syntax.head_end(data)
        if data and not end:
            gathered = bytearray(data)
            while not end:
                if not (data := await self.stream.read()):
                    if not gathered.strip():
                        return b""
                    raise BadMessage("ends inside its head")
                gathered += data
                end = syntax.head_end(gathered, len(gathered) - len(data))
            data = bytes(gathered)
        if end < len(data):
            self.stream.unread(data[end:])
        return data[:end]


class Http1Guest(_Connection):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.answered = False
        self.reusable = True
        self.awaits_request = False
        self._version = b"1.1"

    async def next_request(self) -> HttpRequest | None:
        self.answered = self.reusable = False
        self.awaits_request = True
        head = await self._read_head()
        self.awaits_request = False
        if not head:
            return None
        request = syntax.parse_request(head)
        self._framing = syntax.framing_of(request)
        self._version = request.version
        self.reusable = request.keeps_alive
        return request

    def respond(self, response: HttpResponse) -> None:
        if response.status < 200:
            # HTTP forbids them here, and llhttp would take the final response for this one's body.
            response.drop(b"content-length", b"transfer-encoding")
        if response.status >= 200 or response.status == 101:
            self.answered = True
            self.reusable &= response.keeps_alive and response.status != 101
            self._begin(response, may_chunk=self._version == response.version == b"1.1")
            if self._owed is None and not self._chunking:
                self.reusable = False
                response.drop(b"transfer-encoding", b"connection", b"keep-alive")
                response.put(b"Connection", b"close")
        self._unsent += syntax.format_response(response)


class NoResponse(ConnectionError):
    """The origin closed a connection that it had kept alive, just as a request went out."""


class Http1Origin(_Connection):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._method = b""
        self._keeps_alive = True
        self._awaited = False
        self._used = False

    @property
    def usable(self) -> bool:
        """Bytes that no request asked for would be taken for the next one's response."""
        idle = self.between_messages and not self._awaited
        return idle and self._keeps_alive and not self.stream.ready

    def send(self, request: HttpRequest) -> None:
        self._method = request.method
        self._keeps_alive = request.keeps_alive
        self._awaited = True
        self._begin(request, may_chunk=True)
        if request.version == b"2" and request.method in (b"POST", b"PUT", b"PATCH"):
            request.set_length(self._owed)
        self._unsent = syntax.format_request(request)

    async def response(self) -> HttpResponse:
        used, self._used = self._used, False
        try:
            if not (head := await self._read_head()):
                raise ConnectionResetError("closed with no response")
        except ConnectionError as error:
            raise NoResponse() if used else error from None
        response = syntax.parse_response(head, self._method)
        if response.status >= 200:
            self._framing = syntax.framing_of(response)
            self._keeps_alive &= response.keeps_alive
            self._awaited, self._used = False, True
        return response

    def interrupt(self, error: Exception) -> None:
        self.stream.interrupt(error)
