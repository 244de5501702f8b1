"""/files: downloads and uploads."""

from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Any

from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b import files
from caisson_api.frontends.e2b.envd import entries
from caisson_api.frontends.e2b.envd.bodies import Form, gunzipped
from caisson_api.frontends.e2b.envd.failures import as_envd
from caisson_api.frontends.e2b.envd.signatures import FileQuery, admit
from caisson_api.frontends.e2b.errors import E2bError, unsupported
from caisson_api.frontends.e2b.routes import E2bContext, Routes
from caisson_api.http.exchange import BYTES
from caisson_proto.api.v1 import file_pb2 as pb

routes = Routes()

MAX_FILES = 50_000
_METADATA_HEADER = "x-metadata-"
# What ext4 keeps for one file, less its own bookkeeping, which it also needs for each name.
_MAX_METADATA_BYTES = 4060
_ATTRIBUTE_OVERHEAD = 22
_MAX_KEY_BYTES = 246


def attributes_of(headers: Headers) -> list[str]:
    """Checked here, so that a file never loses its old ones for some that cannot be set."""
    pairs = {
        name.removeprefix(_METADATA_HEADER): headers[name]
        for name in headers
        if name.startswith(_METADATA_HEADER)
    }
    attributes = [f"{entries.METADATA_PREFIX}{key}={value}" for key, value in pairs.items()]
    if not all(text.isascii() and text.isprintable() for text in attributes):
        raise E2bError(400, "Metadata must be printable ASCII.")
    if not all(0 < len(key) <= _MAX_KEY_BYTES for key in pairs):
        raise E2bError(400, f"A key of the metadata needs 1 to {_MAX_KEY_BYTES} characters.")
    if sum(len(text) + _ATTRIBUTE_OVERHEAD for text in attributes) > _MAX_METADATA_BYTES:
        raise E2bError(400, "A file can have about 4,000 bytes of metadata. Send less.")
    return attributes


def _decoded(request: Request) -> AsyncIterable[bytes]:
    coding = request.headers.get("content-encoding", "").strip().lower()
    if coding not in ("", "identity", "gzip"):
        raise unsupported(f"the content encoding {coding[:100]!r}", "Use gzip, or none.")
    return gunzipped(request.stream()) if coding == "gzip" else request.stream()


@routes.on("GET", "/files", keyed=False)
async def download(ctx: E2bContext) -> None:
    query = ctx.query(FileQuery)
    sandbox = await admit(ctx, query, "read")
    await ctx.exchange.read_all()
    async with sandbox.translating():
        with as_envd("read"):
            request = pb.ReadFileRequest(**sandbox.at(query.path))
            await files.download(ctx.router, request, ctx.exchange)
    await ctx.exchange.write(BYTES, b"", more=False)


@routes.on("POST", "/files", keyed=False)
async def upload(ctx: E2bContext) -> Response:
    query = ctx.query(FileQuery)
    sandbox = await admit(ctx, query, "write")
    attributes = attributes_of(ctx.request.headers)
    body = _decoded(ctx.request)

    async def write(
        path: str,
        content: AsyncIterable[bytes],
        sync: Callable[[], Awaitable[pb.WriteSync.ValueType]] | None = None,
    ) -> dict[str, Any]:
        if not path:
            raise E2bError(400, "Name the file, in `?path=` or as its part's filename.")
        first = pb.WriteFileRequest(
            **sandbox.at(path),
            method=pb.WRITE_METHOD_IN_PLACE,
            attributes=attributes,
            attribute_prefix=entries.METADATA_PREFIX,
        )
        async with sandbox.translating():
            with as_envd("write"):
                info = await files.upload(ctx.router, first, content, sync)
        return files.naming(info) | entries.metadata(info) | {"type": "file"}

    media_type, options = parse_options_header(ctx.request.headers.get("content-type"))
    if media_type.decode("latin-1") == BYTES:
        return JSONResponse([await write(query.path, body)])
    if media_type != b"multipart/form-data" or not options.get(b"boundary"):
        raise E2bError(400, f"Send {BYTES}, or multipart/form-data with a boundary.")
    form = Form(body, options[b"boundary"])
    written: list[dict[str, Any]] = []

    async def sync_once() -> pb.WriteSync.ValueType:
        if not query.path and await form.has_more():
            return pb.WRITE_SYNC_LATER
        return pb.WRITE_SYNC_ALL if written else pb.WRITE_SYNC_UNSPECIFIED

    while (name := await form.next_file()) is not None:
        if query.path and written:
            raise E2bError(400, "With `?path=` the form takes one file. The first was written.")
        if len(written) == MAX_FILES:
            raise E2bError(400, f"A form takes {MAX_FILES} files. Those were written.")
        written.append(await write(query.path or name, form.content(), sync_once))
    return JSONResponse(written)
