"""Lists of sandboxes."""

from datetime import UTC, datetime
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote

from pydantic import AwareDatetime, Field
from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.control import views
from caisson_api.frontends.e2b.default_template import native_name
from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_lib.model.labels import OWN_LABELS
from caisson_proto.api.v1 import sandbox_pb2 as pb

# What a Timestamp can hold. An offset can take a date of the first or the last year outside it.
_EARLIEST, _LATEST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)

routes = Routes()


class Paging(Fields):
    limit: int = Field(default=100, ge=1, le=1000)
    nextToken: str = ""


class Matching(Fields):
    metadata: str = ""


class Query(Paging, Matching):
    state: str = ""
    order: Literal["asc", "desc"] = "desc"
    startedAfter: AwareDatetime | None = Field(default=None, ge=_EARLIEST, le=_LATEST)
    template: str = ""


def label_filters(metadata: str) -> list[str]:
    """The SDKs quote each key and value, and then write them as a query string."""
    pairs = parse_qsl(metadata, keep_blank_values=True)
    return [f"{unquote(key)}={unquote(value)}" for key, value in pairs]


def _shown(ctx: E2bContext, found: pb.ListSandboxesResponse) -> list[dict[str, Any]]:
    users = (each for each in found.sandboxes if OWN_LABELS.isdisjoint(each.labels))
    return [views.summary(ctx, views.existing(each)) for each in users]


@routes.on("GET", "/v2/sandboxes")
async def list_sandboxes(ctx: E2bContext) -> Response:
    asked = ctx.query(Query)
    names = set(",".join(ctx.request.query_params.getlist("state")).split(",")) - {""}
    if not names <= set(views.STATES.values()):
        raise E2bError(400, "state: give running, paused or both.")
    request = pb.ListSandboxesRequest(
        states=[state for state, name in views.STATES.items() if name in names or not names],
        labels=label_filters(asked.metadata),
        template=native_name(asked.template, ctx.settings),
        preempted_as_running=True,
        oldest_first=asked.order == "asc",
        page_size=asked.limit,
        page_token=asked.nextToken,
    )
    if asked.startedAfter:
        request.created_since.FromDatetime(asked.startedAfter)
    found = await ctx.router.unary(request)
    return views.page(_shown(ctx, found), found.next_page_token)


@routes.on("GET", "/sandboxes")
async def list_running(ctx: E2bContext) -> Response:
    """The older route, which has no pages."""
    request = pb.ListSandboxesRequest(
        states=[pb.SANDBOX_STATE_RUNNING],
        labels=label_filters(ctx.query(Matching).metadata),
        preempted_as_running=True,
        page_size=1000,
    )
    shown = []
    while True:
        found = await ctx.router.unary(request)
        shown += _shown(ctx, found)
        if not found.next_page_token:
            return JSONResponse(shown)
        request.page_token = found.next_page_token
