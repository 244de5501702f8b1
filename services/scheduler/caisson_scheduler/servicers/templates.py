"""TemplateService."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from caisson_proto.api.v1 import template_pb2 as pb
from caisson_scheduler import templates
from caisson_scheduler.backends import Backends
from caisson_scheduler.shapes import default_size, requested_size


class TemplateServicer:
    def __init__(self, backends: Backends) -> None:
        self._backends = backends

    async def ListTemplates(self, request: pb.ListTemplatesRequest) -> pb.ListTemplatesResponse:
        return pb.ListTemplatesResponse(templates=await templates.all_templates(self._backends))

    async def PrepareTemplate(
        self, request: pb.PrepareTemplateRequest
    ) -> AsyncIterator[pb.PrepareTemplateResponse]:
        name = request.name.strip() or templates.DEFAULT_TEMPLATE
        size = requested_size(request.shape, default_size(self._backends.settings))
        async with aclosing(templates.prepare(self._backends, name, size)) as lines:
            async for line in lines:
                yield pb.PrepareTemplateResponse(progress=line)
