"""How the host answers the tools: a line of JSON, then chunks that each follow their length."""

import json
from collections.abc import Iterator
from typing import BinaryIO

END = b"0\n"


def header(**fields: object) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def framed(chunk: bytes) -> bytes:
    return b"%d\n%b" % (len(chunk), chunk) if chunk else b""


def chunks(stream: BinaryIO) -> Iterator[bytes]:
    while size := int(stream.readline()):
        yield stream.read(size)
