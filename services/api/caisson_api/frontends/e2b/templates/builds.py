"""Starting a build, and following it."""

from contextlib import aclosing
from typing import Any, Literal

from pydantic import Field
from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.control import views
from caisson_api.frontends.e2b.control.listing import Paging
from caisson_api.frontends.e2b.default_template import native_name
from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.files import Uint32
from caisson_api.frontends.e2b.log_pages import Entry, LogQuery
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_api.frontends.e2b.templates import catalogue
from caisson_api.frontends.e2b.templates.recipes import Start, recipe_of
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.api.v1 import build_pb2 as pb
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.api.v1.template_pb2 import GetTemplateRequest, Template

_STATUSES = {
    pb.BUILD_STATE_WAITING: "waiting",
    pb.BUILD_STATE_BUILDING: "building",
    pb.BUILD_STATE_READY: "ready",
    pb.BUILD_STATE_FAILED: "error",
}
_USUAL_DISK_MIB = SchedulerSettings().default_disk_mib

routes = Routes()


class Create(Fields):
    name: str = ""
    # The name, before there were tags.
    alias: str = ""
    tags: tuple[str, ...] = ()
    cpuCount: Uint32 = 0
    memoryMB: Uint32 = 0
    minFreeDiskMb: int = Field(default=0, ge=0, lt=2**31)

    @property
    def disk_mib(self) -> int:
        """A sandbox's writable disk starts empty, but its file system takes a share."""
        return self.minFreeDiskMb and max(self.minFreeDiskMb * 9 // 8, _USUAL_DISK_MIB)


class Poll(Fields):
    logsOffset: Uint32 = 0
    limit: int = Field(default=100, ge=1, le=1000)


class Logs(LogQuery):
    limit: int = Field(default=100, ge=0, le=1000)
    # There is one log, which serves as both.
    source: Literal["temporary", "persistent"] = "persistent"


class BuildsQuery(Paging):
    statuses: str = ""
    tags: str = ""


@routes.on("POST", "/v3/templates")
async def create(ctx: E2bContext) -> Response:
    asked = await ctx.body(Create)
    request = pb.CreateBuildRequest(
        template=asked.name or asked.alias,
        tags=asked.tags,
        shape=Shape(cpus=asked.cpuCount, memory_mib=asked.memoryMB, disk_mib=asked.disk_mib),
    )
    build: pb.Build = (await ctx.router.unary(request)).build
    ids = {"templateID": build.template_id, "buildID": build.id}
    names = {"names": [build.template], "aliases": [build.template], "tags": list(build.tags)}
    return JSONResponse(ids | names | {"public": False}, 202)


async def _named_build(ctx: E2bContext) -> pb.Build:
    request = pb.GetBuildRequest(build_id=ctx.param("build_id"))
    build: pb.Build = (await ctx.router.unary(request)).build
    if ctx.param("template_id") not in (build.template_id, build.template):
        raise E2bError(404, f"Build {build.id} is another template's.")
    return build


@routes.on("POST", "/v2/templates/{template_id}/builds/{build_id}")
async def start(ctx: E2bContext) -> Response:
    asked, build = await ctx.body(Start), await _named_build(ctx)
    source = GetTemplateRequest(name=native_name(asked.fromTemplate, ctx.settings))
    # Only a template that was built has an id. It has its own user and packages.
    provisioned = bool(source.name and (await ctx.router.unary(source)).template.id)
    recipe = recipe_of(asked.model_copy(update={"fromTemplate": source.name}), provisioned)
    await ctx.router.unary(
        pb.StartBuildRequest(build_id=build.id, recipe=recipe, policy=Policy(open=True))
    )
    return Response(status_code=202)


def _entry(line: pb.BuildLogLine) -> Entry:
    return Entry(line.time, "info", line.text, {"step": line.step})


@routes.on("GET", "/templates/{template_id}/builds/{build_id}/logs")
async def logs(ctx: E2bContext) -> Response:
    asked, build = ctx.query(Logs), await _named_build(ctx)
    request = pb.ReadBuildLogRequest(build_id=build.id)
    async with aclosing(ctx.router.server_stream(request)) as batches:
        entries = [_entry(line) async for batch in batches for line in batch.lines]
    return JSONResponse({"logs": [entry.view() for entry in asked.select(entries)]})


@routes.on("GET", "/templates/{template_id}/builds/{build_id}/status")
async def status(ctx: E2bContext) -> Response:
    asked, build = ctx.query(Poll), await _named_build(ctx)
    request = pb.ReadBuildLogRequest(build_id=build.id, offset=asked.logsOffset)
    async with aclosing(ctx.router.server_stream(request)) as batches:
        lines = (await anext(batches, pb.ReadBuildLogResponse())).lines
        # The old SDK stops at the first report of the end, and would miss the rest of the log.
        unread = len(lines) > asked.limit or await anext(batches, None) is not None
    shown: dict[str, Any] = {
        "templateID": build.template_id,
        "buildID": build.id,
        "status": "building" if unread else _STATUSES[build.state],
        "logs": [line.text for line in lines[: asked.limit]],
        "logEntries": [_entry(line).view() for line in lines[: asked.limit]],
    }
    if shown["status"] == "error":
        shown["reason"] = {"message": build.error, "step": build.failed_step, "logEntries": []}
    return JSONResponse(shown)


def _summary(build: pb.Build, template: Template) -> dict[str, Any]:
    ended = {"finishedAt": build.end_time.ToJsonString()} if build.HasField("end_time") else {}
    return ended | {
        "buildID": build.id,
        "status": _STATUSES[build.state],
        "createdAt": build.create_time.ToJsonString(),
        "updatedAt": (build.end_time if ended else build.create_time).ToJsonString(),
        "cpuCount": build.shape.cpus,
        "memoryMB": build.shape.memory_mib,
        "diskSizeMB": build.shape.disk_mib,
        "envdVersion": views.ENVD_VERSION,
        "tags": [tag.name for tag in template.tags if tag.build_id == build.id],
    }


async def _history(ctx: E2bContext, asked: Paging) -> tuple[Template, list[dict[str, Any]], str]:
    """The template, a page of its builds, and the next page's token."""
    request = GetTemplateRequest(name=ctx.param("template_id"))
    template = (await ctx.router.unary(request)).template
    if not template.id:
        return template, [], ""
    found = await ctx.router.unary(
        pb.ListBuildsRequest(
            template=template.id, page_size=asked.limit, page_token=asked.nextToken
        )
    )
    return template, [_summary(build, template) for build in found.builds], found.next_page_token


@routes.on("GET", "/templates/{template_id}/builds")
async def list_builds(ctx: E2bContext) -> Response:
    """Filters thin a page out, so one can be short and still have a next."""
    asked = ctx.query(BuildsQuery)
    _, builds, next_token = await _history(ctx, asked)
    shown = [
        build
        for build in builds
        if not asked.statuses or build["status"] in asked.statuses.split(",")
        if not asked.tags or set(build["tags"]) & set(asked.tags.split(","))
    ]
    return views.page(shown, next_token)


@routes.on("GET", "/templates/{template_id}")
async def template_with_builds(ctx: E2bContext) -> Response:
    template, builds, next_token = await _history(ctx, ctx.query(Paging))
    return views.page(catalogue.view(template) | {"builds": builds}, next_token)
