"""HTTP/1.1 heads and framing, without I/O.

Whatever two servers could read differently is refused. Bodies are always framed afresh.
"""

import re
from abc import ABC, abstractmethod

from caisson_netgw.protocols.http import Field, Head, HttpRequest, HttpResponse, lines

MAX_HEAD = 64 * 1024
MAX_FIELDS = 1000
TOKEN = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]++"
TARGET = rb"[\x21-\x7e\x80-\xff]++"
TEXT = rb"[\t\x20-\x7e\x80-\xff]*+"

_FIELDS = rb"((?:%s:%s\r\n)*+)\r\n" % (TOKEN, TEXT)
_REQUEST = re.compile(rb"(?:\r\n)?(%s) (%s) HTTP/(1\.[01])\r\n%s" % (TOKEN, TARGET, _FIELDS))
_RESPONSE = re.compile(rb"HTTP/(1\.[01]) ([1-9]\d\d)((?: %s)?)\r\n%s" % (TEXT, _FIELDS))
_TRAILERS = re.compile(_FIELDS)
_BLANK_LINE = re.compile(rb"\n\r?\n")
_LINE_END = re.compile(rb"\r?\n")
_FOLD = re.compile(rb"\r\n[ \t]+")
_CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})(?:[ \t]*;%s)?\r\n" % TEXT)
_MAX_CHUNK_LINE = 4096
_CHUNKS_PER_FEED = 512


class BadMessage(Exception):
    """The text completes "The request ...", and quotes nothing from the message."""


def head_end(data: bytes | bytearray, searched: int = 0) -> int:
    """Where the head ends, or zero if it has not. `searched` bytes were there the last time."""
    found = _BLANK_LINE.search(data, max(0, searched - 2), MAX_HEAD)
    if not found and len(data) >= MAX_HEAD:
        raise BadMessage(f"has a head of more than {MAX_HEAD // 1024} KiB")
    return found.end() if found else 0


def parse_request(head: bytes) -> HttpRequest:
    if not (match := _REQUEST.fullmatch(head)):
        raise BadMessage("has a request line or header that is not valid HTTP/1.1")
    request = HttpRequest(match[1], match[2], match[3], _fields(match[4]))
    request.has_body = _read_framing(request) or bool(request.length)
    return request


def parse_response(head: bytes, method: bytes) -> HttpResponse:
    # Old servers end lines with LF alone, or fold them. Clients accept both.
    match = _RESPONSE.fullmatch(head) or _RESPONSE.fullmatch(
        _FOLD.sub(b" ", _LINE_END.sub(b"\r\n", head))
    )
    if not match:
        raise BadMessage("has a status line or header that is not valid HTTP/1.1")
    response = HttpResponse(int(match[2]), match[3], match[1], _fields(match[4]))
    if response.may_have_body(method):
        if len(set(sizes := response.tokens(b"content-length"))) == 1 and len(sizes) > 1:
            response.put(b"Content-Length", sizes[0])
        response.ends_by_closing = not _read_framing(response) and response.length is None
        response.has_body = response.length != 0
    return response


def format_request(request: HttpRequest) -> bytes:
    version = b"1.0" if request.version == b"1.0" else b"1.1"
    start = b"%s %s HTTP/%s\r\n" % (request.method, request.target, version)
    return b"%s%s\r\n" % (start, lines(request.fields))


def format_response(response: HttpResponse) -> bytes:
    start = b"HTTP/%s %d%s\r\n" % (response.version, response.status, response.reason)
    return b"%s%s\r\n" % (start, lines(response.fields))


def declared_length(head: Head) -> int | None:
    text = head.values.get(b"content-length")
    if text is not None and not (text.isdigit() and len(text) <= 18):
        raise BadMessage("has a Content-Length that is repeated or not a number")
    return None if text is None else int(text)


def _fields(block: bytes) -> list[Field]:
    found = block.splitlines(keepends=True)
    if len(found) > MAX_FIELDS:
        raise BadMessage(f"has more than {MAX_FIELDS} headers")
    fields = []
    for line in found:
        name, _, value = line.partition(b":")
        fields.append((name.lower(), value.strip(), line))
    return fields


def _read_framing(head: Head) -> bool:
    """Sets the length, and tells whether the body is chunked."""
    head.length = declared_length(head)
    coding = head.values.get(b"transfer-encoding")
    if coding is None:
        return False
    if head.length is not None:
        raise BadMessage("has both Content-Length and Transfer-Encoding")
    if coding.lower() != b"chunked" or head.version == b"1.0":
        raise BadMessage("has a Transfer-Encoding other than HTTP/1.1's chunked")
    if all(line.lower() != b"transfer-encoding: chunked\r\n" for _, _, line in head.fields):
        # With a tab after the word, llhttp takes it for another coding.
        head.drop(b"transfer-encoding")
        head.put(b"Transfer-Encoding", b"chunked")
    return True


class Framing(ABC):
    def __init__(self) -> None:
        self.done = False
        self.trailers: list[Field] = []

    @abstractmethod
    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """Returns body bytes, and the input that it did not use. No input means the end."""


def framing_of(head: Head) -> Framing:
    if not head.has_body:
        return FixedLength(0)
    if head.length is not None:
        return FixedLength(head.length)
    return Chunked() if b"transfer-encoding" in head.values else UntilClose()


class FixedLength(Framing):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.done = not length
        self._left = length

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        if not data:
            raise BadMessage("ends before its Content-Length")
        body, rest = data[: self._left], data[self._left :]
        self._left -= len(body)
        self.done = not self._left
        return body, rest


class UntilClose(Framing):
    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        self.done = not data
        return data, b""


class Chunked(Framing):
    """Chunk extensions are checked and dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._left = 0
        self._line = b""
        self._take_line = self._size_line
        self._trailer_block = bytearray()

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        if not data:
            raise BadMessage("ends before its last chunk")
        pieces = []
        at = 0
        for _ in range(3 * _CHUNKS_PER_FEED):
            if self.done or at == len(data):
                break
            if self._left:
                pieces.append(data[at : at + self._left])
                at += len(pieces[-1])
                self._left -= len(pieces[-1])
                continue
            end = data.find(b"\n", at) + 1 or len(data)
            line, self._line, at = self._line + data[at:end], b"", end
            if len(line) + len(self._trailer_block) > MAX_HEAD:
                raise BadMessage("has a chunk line or trailers that are too long")
            if line.endswith(b"\n"):
                self._take_line(line)
            else:
                self._line = line
        return b"".join(pieces), data[at:]

    def _size_line(self, line: bytes) -> None:
        if len(line) > _MAX_CHUNK_LINE or not (match := _CHUNK_LINE.fullmatch(line)):
            raise BadMessage("has a malformed chunk size")
        self._left = int(match[1], 16)
        self._take_line = self._chunk_end if self._left else self._trailer_line

    def _chunk_end(self, line: bytes) -> None:
        if line != b"\r\n":
            raise BadMessage("has a chunk that is longer than it says")
        self._take_line = self._size_line

    def _trailer_line(self, line: bytes) -> None:
        self._trailer_block += line
        if line in (b"\r\n", b"\n"):
            if not (match := _TRAILERS.fullmatch(bytes(self._trailer_block))):
                raise BadMessage("has malformed trailers")
            self.trailers = _fields(match[1])
            self.done = True
