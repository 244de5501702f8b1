"""The files of COPY steps. The SDKs send them to a URL that must authorise itself."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import quote

from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_api.http.scheme import client_scheme
from caisson_api.model.tokens import Purpose
from caisson_proto.api.v1 import build_pb2 as pb
from caisson_proto.api.v1.template_pb2 import GetTemplateRequest

_PATH = "/templates/{template_id}/files/{name}"
_URL_SECONDS = 3600
_MESSAGE_BYTES = 1 << 20

routes = Routes()


class UploadQuery(Fields):
    token: str = ""


@routes.on("GET", _PATH)
async def find(ctx: E2bContext) -> Response:
    name, router = ctx.param("name"), ctx.router
    template = (await router.unary(GetTemplateRequest(name=ctx.param("template_id")))).template
    found = await router.unary(
        pb.FindUploadRequest(template=template.id or template.name, name=name)
    )
    expiry = int(time.time()) + _URL_SECONDS
    token = await ctx.tokens.mint(Purpose.UPLOAD, f"{template.id}.{expiry}.{name}")
    path = _PATH.format(template_id=template.id, name=quote(name, safe=""))
    scheme = client_scheme(ctx.request, ctx.settings)
    url = ctx.request.url.replace(scheme=scheme, path=path).replace_query_params(token=token)
    return JSONResponse({"present": found.present, "url": str(url)}, 201)


@routes.on("PUT", _PATH, keyed=False)
async def write(ctx: E2bContext) -> Response:
    subject, key_id = await ctx.tokens.claim(Purpose.UPLOAD, ctx.query(UploadQuery).token)
    template_id, expiry, name = subject.split(".", 2)
    if (template_id, name) != (ctx.param("template_id"), ctx.param("name")):
        raise E2bError(401, "The token is another upload's.")
    if int(expiry) < time.time():
        raise E2bError(401, "The upload's URL has expired. Start the build again.")
    await ctx.authenticator.admit_token(key_id)

    async def messages() -> AsyncGenerator[pb.WriteUploadRequest, None]:
        yield pb.WriteUploadRequest(template=template_id, name=name)
        async for data in ctx.request.stream():
            for start in range(0, len(data), _MESSAGE_BYTES):
                yield pb.WriteUploadRequest(data=data[start : start + _MESSAGE_BYTES])
        yield pb.WriteUploadRequest(last=True)

    async with aclosing(messages()) as requests:
        await ctx.router.client_stream(requests)
    return Response()
