"""TemplateService."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection, Database
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import template_pb2 as pb
from caisson_scheduler.db import templates, workers
from caisson_scheduler.model.shape import requested_shape
from caisson_scheduler.model.template_names import checked_tags, split_tag
from caisson_scheduler.operations.catalog import DEFAULT_TEMPLATE, Catalog, built_in, describe


@dataclass
class TemplateServicer:
    catalog: Catalog
    database: Database

    async def ListTemplates(self, request: pb.ListTemplatesRequest) -> pb.ListTemplatesResponse:
        known = await self.catalog.known_workers()
        async with self.database.connection() as connection:
            built = await templates.all_visible(connection, current_caller().scope)
            await describe(connection, known, built)
        every = [*built_in(known).values(), *built]
        return pb.ListTemplatesResponse(templates=sorted(every, key=lambda each: each.name))

    async def GetTemplate(self, request: pb.GetTemplateRequest) -> pb.GetTemplateResponse:
        known = await self.catalog.known_workers()
        if template := built_in(known).get(request.name.strip()):
            return pb.GetTemplateResponse(template=template)
        name, tag = split_tag(request.name)
        async with self.database.connection() as connection:
            template = await templates.require(connection, name, current_caller().scope)
            if tag is not None:
                await templates.version(connection, template, tag)
            await describe(connection, known, [template])
        return pb.GetTemplateResponse(template=template)

    async def PrepareTemplate(
        self, request: pb.PrepareTemplateRequest
    ) -> AsyncIterator[pb.PrepareTemplateResponse]:
        name = request.name.strip() or DEFAULT_TEMPLATE
        scope = current_caller().scope
        key, usual = await self.catalog.resolve(name, scope)
        shape = requested_shape(request.shape, usual)
        async with aclosing(self.catalog.prepare(key, shape, scope)) as lines:
            async for line in lines:
                yield pb.PrepareTemplateResponse(progress=line)

    async def DeleteTemplate(self, request: pb.DeleteTemplateRequest) -> pb.DeleteTemplateResponse:
        async with self.database.transaction() as connection:
            await templates.delete(connection, (await _own(connection, request.name)).id)
        return pb.DeleteTemplateResponse()

    async def ShareTemplate(self, request: pb.ShareTemplateRequest) -> pb.ShareTemplateResponse:
        async with self.database.transaction() as connection:
            template = await _own(connection, request.name)
            await templates.share(connection, template.id, request.shared)
        return pb.ShareTemplateResponse()

    async def TagTemplate(self, request: pb.TagTemplateRequest) -> pb.TagTemplateResponse:
        (name, tag), tags = split_tag(request.name), checked_tags(request.tags)
        async with self.database.transaction() as connection:
            template = await _own(connection, name)
            version = await templates.version(connection, template, tag)
            await templates.tag(connection, template.id, version.build_id, tags)
        return pb.TagTemplateResponse(build_id=version.build_id)

    async def UntagTemplate(self, request: pb.UntagTemplateRequest) -> pb.UntagTemplateResponse:
        tags = checked_tags(request.tags)
        async with self.database.transaction() as connection:
            await templates.untag(connection, (await _own(connection, request.name)).id, tags)
        return pb.UntagTemplateResponse()


async def _own(connection: Connection, name: str) -> pb.Template:
    if name.strip() in built_in(await workers.load(connection)):
        raise CaissonError(
            Reason.INVALID_ARGUMENT, f"{name!r} is built in, so it cannot be deleted or changed."
        )
    return await templates.require_own(connection, name, current_caller().scope)
