"""The files of COPY steps. The SDKs send them to a URL that must authorise itself."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import quote

from starlette.responses import JSONResponse, Response

from caisson_api.auth.tokens import Purpose
from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.routing import Call, Fields, Routes
from caisson_api.http.scheme import client_scheme
from caisson_api.model.contract import RPC_OF
from caisson_proto.api.v1 import build_pb2 as pb
from caisson_proto.api.v1.template_pb2 import GetTemplateRequest

_PATH = "/templates/{template_id}/files/{name}"
_URL_SECONDS = 3600
_MESSAGE_BYTES = 1 << 20

routes = Routes()


class Pass(Fields):
    token: str = ""


@routes.on("GET", _PATH)
async def find(call: Call) -> Response:
    name, relay = call.param("name"), call.relay
    template = (await relay.ask(GetTemplateRequest(name=call.param("template_id")))).template
    found = await relay.ask(pb.FindUploadRequest(template=template.id or template.name, name=name))
    expiry = int(time.time()) + _URL_SECONDS
    token = await relay.tokens.mint(Purpose.UPLOAD, f"{template.id}.{expiry}.{name}")
    path = _PATH.format(template_id=template.id, name=quote(name, safe=""))
    scheme = client_scheme(call.request, call.settings)
    url = call.request.url.replace(scheme=scheme, path=path).replace_query_params(token=token)
    return JSONResponse({"present": found.present, "url": str(url)}, 201)


@routes.on("PUT", _PATH, keyed=False)
async def store(call: Call) -> Response:
    subject, key_id = await call.relay.tokens.claim(Purpose.UPLOAD, call.query(Pass).token)
    template_id, expiry, name = subject.split(".", 2)
    if (template_id, name) != (call.param("template_id"), call.param("name")):
        raise E2bError(401, "The token is another upload's.")
    if int(expiry) < time.time():
        raise E2bError(401, "The upload's URL has expired. Start the build again.")
    await call.relay.admit_holder(key_id)

    async def messages() -> AsyncGenerator[pb.WriteUploadRequest, None]:
        yield pb.WriteUploadRequest(template=template_id, name=name)
        async for data in call.request.stream():
            for start in range(0, len(data), _MESSAGE_BYTES):
                yield pb.WriteUploadRequest(data=data[start : start + _MESSAGE_BYTES])
        yield pb.WriteUploadRequest(last=True)

    async with aclosing(messages()) as requests:
        await call.relay.upload(RPC_OF[pb.WriteUploadRequest], requests)
    return Response()
