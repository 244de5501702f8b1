"""The program that decompresses a layer or an upload, or lists an image's tar file."""

import gzip
import io
import json
import posixpath
import tarfile
import zlib
from collections.abc import Callable

import zstandard

from caisson_vmm.builds.confined.channel import Message
from caisson_vmm.builds.confined.serve import Call, Refusal
from caisson_vmm.builds.confined.span import Span

_CHUNK_BYTES = 512 << 10
# What `zstd --long` uses, and so the most memory that one stream can claim.
_MAX_WINDOW_BYTES = 128 << 20
_MAX_MEMBERS = 10_000
_MAX_HEADER_BYTES = 16 << 20


class _LimitedReader(io.BufferedReader):
    """tarfile reads an extended header whole, however large it claims to be."""

    allowance = _MAX_HEADER_BYTES

    def read(self, size: int | None = -1) -> bytes:
        self.allowance -= size if size and size > 0 else 0
        if self.allowance < 0 or size is None or size < 0:
            raise tarfile.ReadError("its headers are too large")
        return super().read(size)


async def _unpack(call: Call, request: Message) -> None:
    file = io.BufferedReader(Span.named_in(request), _CHUNK_BYTES)
    read: Callable[[int], bytes]
    if request.fields["format"] == "gzip":
        read = gzip.GzipFile(fileobj=file, mode="rb").read
    else:
        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES)
        read = decompressor.stream_reader(file, read_across_frames=True).read
    try:
        while chunk := read(_CHUNK_BYTES):
            await call.send(Message(data=chunk))
    except (gzip.BadGzipFile, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise Refusal(f"A compressed archive is damaged: {error}.") from None


async def _list(call: Call, request: Message) -> None:
    """Where each regular file starts, and its size."""
    span, files, links = Span.named_in(request), {}, {}
    try:
        for count, member in enumerate(tarfile.TarFile(fileobj=_LimitedReader(span))):
            if count == _MAX_MEMBERS:
                raise tarfile.ReadError(f"it has over {_MAX_MEMBERS} entries")
            name = posixpath.normpath(member.name)
            if member.isreg() and not member.issparse():
                files[name] = member.offset_data, member.size
            elif member.issym():  # Docker stores a repeated layer as a link.
                target = posixpath.join(posixpath.dirname(name), member.linkname)
                links[name] = posixpath.normpath(target)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise Refusal(f"The image is not a whole tar archive: {str(error)[:100]}.") from None
    files |= {name: files[target] for name, target in links.items() if target in files}
    await call.send(Message(data=json.dumps(files).encode()))


HANDLERS = {"unpack": _unpack, "list": _list}
