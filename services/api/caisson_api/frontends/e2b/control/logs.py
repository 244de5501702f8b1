"""A sandbox's log. On E2B it is what the platform says of the sandbox, so here it is its events."""

import json
from contextlib import aclosing

from pydantic import Field
from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.log_pages import Direction, Entry, Level, LogQuery
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_proto.api.v1 import sandbox_pb2 as pb

routes = Routes()


class Since(Fields):
    start: int = Field(default=0, ge=0)
    limit: int = Field(default=1000, ge=0)


class Query(LogQuery):
    direction: Direction = "backward"


def _entry(event: pb.Event) -> Entry:
    level: Level = "error" if event.state == pb.SANDBOX_STATE_LOST else "info"
    message = f"Sandbox {event.kind}" + (f": {event.detail}" if event.detail else "")
    return Entry(event.time, level, message, {"fields": {"logger": "lifecycle"}})


async def _selected(ctx: E2bContext, query: LogQuery) -> list[Entry]:
    request = pb.WatchEventsRequest(sandbox_id=ctx.param("sandbox_id"), after=0)
    async with aclosing(ctx.router.server_stream(request)) as responses:
        return query.select([_entry(response.event) async for response in responses])


def _line(entry: Entry) -> dict[str, str]:
    """E2B's command line parses `line`."""
    line = {"level": entry.level, "message": entry.message, **entry.rest["fields"]}
    return {"timestamp": entry.time.ToJsonString(), "line": json.dumps(line)}


@routes.on("GET", "/sandboxes/{sandbox_id}/logs")
async def since(ctx: E2bContext) -> Response:
    asked = ctx.query(Since)
    entries = await _selected(ctx, LogQuery(cursor=asked.start, limit=min(asked.limit, 1000)))
    return JSONResponse({"logs": [*map(_line, entries)], "logEntries": [*map(Entry.view, entries)]})


@routes.on("GET", "/v2/sandboxes/{sandbox_id}/logs")
async def search(ctx: E2bContext) -> Response:
    return JSONResponse(
        {"logs": [entry.view() for entry in await _selected(ctx, ctx.query(Query))]}
    )
