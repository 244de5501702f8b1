"""Takes an upload's body apart as it arrives: its gzip coding, and its multipart form."""

import asyncio
import re
import zlib
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from caisson_api.frontends.e2b.errors import E2bError

PIECE_BYTES = 256 * 1024
_GZIP = 16 + zlib.MAX_WBITS
# A path of the greatest length, with every byte escaped.
_MAX_HEADER_BYTES = 16 * 1024
_QUOTED_NAME = re.compile(r'(.*?)"\s*(?:;\s*[\w*-]+=.*)?', re.DOTALL)
_HTML_ESCAPE = re.compile(r"%(22|0A|0D)")
_HTTPX_ESCAPE = re.compile(r'%(22|0A|0D|09)|\\([\\"])')


async def gunzipped(body: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """In small pieces, however well it was compressed."""
    inflater = zlib.decompressobj(_GZIP)
    async for data in body:
        while data:
            if inflater.eof:
                inflater = zlib.decompressobj(_GZIP)
            try:
                yield inflater.decompress(data, PIECE_BYTES)
            except zlib.error as error:
                raise E2bError(400, f"The body is not gzip ({error}).") from None
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            await asyncio.sleep(0)
    if not inflater.eof:
        raise E2bError(400, "The gzip body is cut short. Send it again.")


def file_name(disposition: str, boundary: bytes) -> str:
    """Undoes a client's escapes. None escapes `%`, so those of other characters are left alone.

    JavaScript and curl follow HTML, and begin a boundary with dashes. Python's httpx and Go begin
    it with a digit or a letter, and escape backslashes too.
    """
    if not (quoted := _QUOTED_NAME.fullmatch(disposition.partition('filename="')[2])):
        return parse_options_header(disposition)[1].get(b"filename", b"").decode("latin-1")
    escape = _HTML_ESCAPE if boundary.startswith(b"-") else _HTTPX_ESCAPE
    return escape.sub(lambda found: chr(int(found[1], 16)) if found[1] else found[2], quoted[1])


class Form:
    """Call `next_file`, read all of `content`, and repeat."""

    def __init__(self, body: AsyncIterable[bytes], boundary: bytes) -> None:
        self._body = aiter(body)
        self._boundary = boundary
        # Each part is its Content-Disposition as text, its bytes, and None.
        self._parsed: deque[str | bytes | None] = deque()
        self._name, self._value = bytearray(), bytearray()
        self._disposition = ""
        self._ended = False
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": lambda data, start, end: self._name.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": lambda data, start, end: self._parsed.append(data[start:end]),
                    "on_part_end": lambda: self._parsed.append(None),
                    "on_end": self._end,
                },
                max_header_size=_MAX_HEADER_BYTES,
            )
        except FormParserError as error:
            raise _malformed(error) from None

    async def next_file(self) -> str | None:
        """The next part's file name, which may be empty, or None after the last part."""
        disposition = await self._next()
        if not isinstance(disposition, str):
            return None
        _, options = parse_options_header(disposition)
        if options.get(b"name") != b"file":
            raise E2bError(400, "Every part of the form must be named `file`.")
        try:
            return file_name(disposition, self._boundary).encode("latin-1").decode()
        except UnicodeDecodeError:
            raise E2bError(400, "A file's name must be UTF-8.") from None

    async def content(self) -> AsyncIterator[bytes]:
        while isinstance(data := await self._next(), bytes):
            yield data

    async def _next(self) -> str | bytes | None:
        return self._parsed.popleft() if await self.has_more() else None

    async def has_more(self) -> bool:
        """After a part's content, whether another part follows."""
        while not self._parsed and not self._ended:
            data = await anext(self._body, None)
            if data is None:
                raise E2bError(400, "The form ends before its final boundary. Send it again.")
            try:
                self._parser.write(data)
            except FormParserError as error:
                raise _malformed(error) from None
        return bool(self._parsed)

    def _end_header(self) -> None:
        if self._name.lower() == b"content-disposition":
            self._disposition = self._value.decode("latin-1")
        self._name.clear()
        self._value.clear()

    def _begin_part(self) -> None:
        self._parsed.append(self._disposition)
        self._disposition = ""

    def _end(self) -> None:
        self._ended = True


def _malformed(error: FormParserError) -> E2bError:
    return E2bError(400, f"The multipart form is malformed: {error}.")
