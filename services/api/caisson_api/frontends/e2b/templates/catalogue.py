"""Finding, tagging, publishing and deleting templates."""

from typing import Any

from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.control import views
from caisson_api.frontends.e2b.control.listing import Paging
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import template_pb2 as pb
from caisson_proto.api.v1.snapshot_pb2 import DeleteSnapshotRequest

# The SDKs insist on these.
_NOT_RECORDED = {"createdBy": None, "lastSpawnedAt": None, "spawnCount": 0}

routes = Routes()


class Tag(Fields):
    target: str
    tags: tuple[str, ...]


class Untag(Fields):
    name: str
    tags: tuple[str, ...]


class Update(Fields):
    public: bool | None = None


class Team(Fields):
    # E2B's command line sends it if one is configured. Here the key alone decides.
    teamID: str = ""


def view(template: pb.Template) -> dict[str, Any]:
    times = [template.create_time, *(tag.update_time for tag in template.tags)]
    default = next((tag for tag in template.tags if tag.name == "default"), None)
    newest = max(template.tags, key=lambda tag: views.moment(tag.update_time), default=None)
    tag = default or newest or pb.TemplateTag()
    build: dict[str, Any] = {
        "buildID": tag.build_id,
        "cpuCount": tag.shape.cpus,
        "memoryMB": tag.shape.memory_mib,
        "diskSizeMB": tag.shape.disk_mib,
        "envdVersion": views.ENVD_VERSION,
    }
    if default:
        tagged = default.update_time.ToJsonString()
        build["defaultBuild"] = build | {
            "status": "ready",
            "createdAt": tagged,
            "updatedAt": tagged,
        }
    return {
        **build,
        **_NOT_RECORDED,
        "buildStatus": "ready" if newest or not template.id else "waiting",
        "buildCount": len({each.build_id for each in template.tags}),
        "isDefault": not template.id,
        "aliases": [template.name],
        "templateID": template.id or template.name,
        "names": [template.name],
        "public": template.shared or not template.id,
        "createdAt": template.create_time.ToJsonString(),
        "updatedAt": max(times, key=views.moment).ToJsonString(),
    }


async def _named(ctx: E2bContext) -> pb.Template:
    request = pb.GetTemplateRequest(name=ctx.param("name"))
    template: pb.Template = (await ctx.router.unary(request)).template
    return template


@routes.on("POST", "/templates/tags")
async def tag(ctx: E2bContext) -> Response:
    asked = await ctx.body(Tag)
    tagged = await ctx.router.unary(pb.TagTemplateRequest(name=asked.target, tags=asked.tags))
    return JSONResponse({"tags": asked.tags, "buildID": tagged.build_id}, 201)


@routes.on("DELETE", "/templates/tags")
async def untag(ctx: E2bContext) -> None:
    asked = await ctx.body(Untag)
    await ctx.router.unary(pb.UntagTemplateRequest(name=asked.name, tags=asked.tags))


@routes.on("GET", "/templates/aliases/{name}", "/v2/templates/{name}")
async def describe(ctx: E2bContext) -> Response:
    return JSONResponse(view(await _named(ctx)))


@routes.on("GET", "/templates/{name}/tags")
async def list_tags(ctx: E2bContext) -> Response:
    return JSONResponse(
        [
            {"tag": tag.name, "buildID": tag.build_id, "createdAt": tag.update_time.ToJsonString()}
            for tag in (await _named(ctx)).tags
        ]
    )


@routes.on("GET", "/v2/templates")
async def list_templates(ctx: E2bContext) -> Response:
    asked, every = ctx.query(Paging), (await ctx.router.unary(pb.ListTemplatesRequest())).templates
    rest = sorted((each for each in every if each.id > asked.nextToken), key=lambda each: each.id)
    shown = rest[: asked.limit]
    return views.page([*map(view, shown)], shown[-1].id if len(rest) > len(shown) else "")


@routes.on("GET", "/templates")
async def list_all(ctx: E2bContext) -> Response:
    """The older route, which has no pages."""
    ctx.query(Team)
    every = (await ctx.router.unary(pb.ListTemplatesRequest())).templates
    return JSONResponse([view(each) for each in every if each.id])


@routes.on("PATCH", "/templates/{name}", "/v2/templates/{name}")
async def publish(ctx: E2bContext) -> Response:
    """The widest public that a tenant may reach is the scopes below its own."""
    asked, template = await ctx.body(Update), await _named(ctx)
    if asked.public is not None:
        name = template.id or template.name
        await ctx.router.unary(pb.ShareTemplateRequest(name=name, shared=asked.public))
    return JSONResponse({"names": [template.name]})


@routes.on("DELETE", "/templates/{name}")
async def delete(ctx: E2bContext) -> None:
    """To E2B a snapshot is a template too."""
    try:
        await ctx.router.unary(pb.DeleteTemplateRequest(name=ctx.param("name")))
    except CaissonError as error:
        if error.reason != Reason.TEMPLATE_NOT_FOUND:
            raise
        await ctx.router.unary(DeleteSnapshotRequest(snapshot=ctx.param("name")))
