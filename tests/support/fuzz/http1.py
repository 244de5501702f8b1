"""What the HTTP/1 fuzzers share: the gateway's relay without sockets, and two other parsers."""

from contextlib import suppress
from dataclasses import dataclass, field

import h11
import httptools

WORDS = [
    *(b"\r\n", b"\r\n\r\n", b"\n", b"\r", b"\t", b": ", b", ", b";a=b", b';a="\r\n"', b"0\r\n\r\n"),
    *(b"Content-Length: ", b"Transfer-Encoding: ", b"chunked", b"identity", b"Trailer: ", b"TE: "),
    *(b"Connection: ", b"Proxy-Connection: ", b"close", b"keep-alive", b"Upgrade: ", b"upgrade"),
    *(b"websocket", b"Expect: 100-continue", b"Host: a.test", b"HTTP/1.0", b"HTTP/1.1"),
    *(b"CONNECT", b"HEAD", b"OPTIONS *", b"http://a.test", b"100", b"101", b"204", b"205", b"304"),
]


class MemoryStream:
    """Gives its input `step` bytes at a time, and keeps what is sent."""

    def __init__(self, data=b"", step=1 << 20):
        self.left, self._step, self.sent = data, step, b""

    async def read(self):
        data, self.left = self.left[: self._step], self.left[self._step :]
        return data

    def unread(self, data):
        self.left = data + self.left

    def send(self, data):
        self.sent += data

    async def drain(self):
        pass


def at_once(work):
    """The result of a coroutine that never waits."""
    try:
        work.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("It waited.")


@dataclass
class Message:
    # A method and a target, or a status.
    start: object = None
    fields: list = field(default_factory=list)
    body: bytes = b""
    complete: bool = False


async def relay(start, head, source, sink):
    """Passes the body on, once the head has been."""
    message = Message(start, [each[:2] for each in head.fields])
    while head.has_body and (data := await source.read()):
        message.body += data
        await sink.write(data)
    message.complete = True
    return message


def by_h11(data, method=None):
    """Like `by_llhttp`. With a method, it reads the responses to a request with that method."""
    peer = h11.Connection(h11.CLIENT if method else h11.SERVER)
    if method:
        peer.send(h11.Request(method=method, target="/", headers=[("Host", "a.test")]))
    peer.receive_data(data)
    peer.receive_data(b"")
    messages = []
    try:
        while (event := peer.next_event()) is not h11.PAUSED:
            if isinstance(event, h11.ConnectionClosed):
                break
            if isinstance(event, h11.Data):
                messages[-1].body += event.data
            elif isinstance(event, h11.EndOfMessage):
                messages[-1].complete = True
                break
            else:
                start = event.status_code if method else (event.method, event.target)
                interim = isinstance(event, h11.InformationalResponse)
                messages.append(Message(start, list(event.headers), complete=interim))
    except h11.RemoteProtocolError:
        return [*(each for each in messages if each.complete), None]
    return messages + [Message()] * bool(peer.trailing_data[0])


class _Callbacks:
    def __init__(self):
        self.messages, self.parser, self._target = [], None, b""

    def on_message_begin(self):
        self.messages.append(Message())
        self._target = b""

    def on_url(self, piece):
        self._target += piece

    def on_header(self, name, value):
        if self.messages[-1].start is None:
            self.messages[-1].fields.append((name.lower(), value.strip(b" \t")))

    def on_headers_complete(self):
        parser = self.parser
        is_request = isinstance(parser, httptools.HttpRequestParser)
        start = (parser.get_method(), self._target) if is_request else parser.get_status_code()
        self.messages[-1].start = start

    def on_body(self, data):
        self.messages[-1].body += data

    def on_message_complete(self):
        self.messages[-1].complete = True


def by_llhttp(data, kind):
    """The messages that it finds, and then None if it refuses the rest."""
    seen = _Callbacks()
    seen.parser = kind(seen)
    try:
        with suppress(httptools.HttpParserUpgrade):
            seen.parser.feed_data(data)
    except httptools.HttpParserError as error:
        assert not isinstance(error, httptools.HttpParserCallbackError)
        # It may already have acted on those that it took for whole.
        return [*(each for each in seen.messages if each.complete), None]
    finally:
        seen.parser = None
    return seen.messages


def agree(ours, theirs):
    """A parser that refuses cannot misread. One that accepts must find the same messages."""

    def value(name, text):
        # h11 folds repeats of one length, and puts the name of a coding in lower case.
        if name in (b"content-length", b"transfer-encoding"):
            return name, frozenset(each.strip() for each in text.lower().split(b","))
        return name, text

    def plain(messages):
        return [(m.start, {value(*f) for f in m.fields}, m.body, m.complete) for m in messages]

    if theirs and theirs[-1] is None:
        ours, theirs = ours[: len(theirs) - 1], theirs[:-1]
    assert plain(ours) == plain(theirs), (ours, theirs)
