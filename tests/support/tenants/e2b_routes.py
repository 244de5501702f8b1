"""The cases of every E2B route, and the tokens that those without an API key take."""

import json
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from caisson_api.frontends.e2b.envd import envelopes
from tests.support.tenants.calls import Answer
from tests.support.tenants.rpcs import JUPYTER

STREAM = "application/connect+json"


class Route(NamedTuple):
    """`request` gives the path's parameters in order, and then httpx's options. See `rpcs.Case`."""

    request: Callable
    filtered: bool = False
    lacks: str = ""
    endless: bool = False
    absence: str = ""
    # The kind of token that it takes in place of a key.
    token: str = ""


def at(find, body=None, **options):
    return Route(lambda o: (find(o), {"json": body}), **options)


def listing(make):
    return Route(lambda o: make(o) and ({},), filtered=True)


def sent(body):
    return Route(lambda o: ({"json": body(o)},))


def box(owner):
    return owner.box


def template(owner):
    return owner.template


def awake(owner):
    return owner.sleeper_after("ResumeSandbox")


def of_build(build, body=None):
    return build["template_id"], build["id"], {"json": body}


def inside(options, *parameters, **more):
    return Route(lambda o: (*parameters, options(o)), token="access", **more)


def unary(body):
    return inside(lambda o: {"json": body(o)})


def streamed(body, **more):
    headers = {"content-type": STREAM}
    return inside(lambda o: {"content": envelopes.encode(body(o)), "headers": headers}, **more)


def cell(body=None, *parameters):
    return inside(lambda _: {"json": body}, *parameters, lacks=JUPYTER)


def process(owner):
    return {"process": {"pid": owner.new_process()}}


def watcher(owner):
    return {"watcherId": owner.new_watcher()}


def contents(path, body=None):
    return Route(
        lambda o: (o.mounted_volume, {"params": {"path": path(o)}, "json": body}), token="volume"
    )


def volume_file(owner):
    name = owner.mounted_volume and owner.name()
    where = {"sandbox_id": owner.mounter, "access": {"privileged": True}}
    owner.ask("WriteFile", path=f"/mnt/v/{name}", **where)
    return name


def fresh(owner):
    return owner.name()


CASES = {
    "POST /sandboxes": [sent(lambda o: {"templateID": o.snapshot})],
    "POST /v2/sandboxes": [sent(lambda o: {"templateID": o.template})],
    "POST /sandboxes/{sandbox_id}/fork": [at(awake)],
    "DELETE /sandboxes/{sandbox_id}": [at(lambda o: o.new_sandbox())],
    "GET /sandboxes/{sandbox_id}": [at(box)],
    "GET /v2/sandboxes": [listing(box)],
    "GET /sandboxes": [listing(box)],
    "GET /sandboxes/metrics": [
        Route(lambda o: ({"params": {"sandbox_ids": o.box}},), absence='"sandboxes":{}')
    ],
    "GET /sandboxes/{sandbox_id}/logs": [at(box)],
    "GET /v2/sandboxes/{sandbox_id}/logs": [at(box)],
    "POST /sandboxes/{sandbox_id}/refreshes": [at(box)],
    "POST /sandboxes/{sandbox_id}/resume": [
        at(lambda o: o.sleeper_after("ResumeSandbox", "PauseSandbox"), {"timeout": 3600})
    ],
    "POST /sandboxes/{sandbox_id}/timeout": [at(box, {"timeout": 3600})],
    "PUT /sandboxes/{sandbox_id}/paused-retention": [at(box, {"pausedRetentionSeconds": 86400})],
    "POST /sandboxes/{sandbox_id}/pause": [at(awake)],
    "POST /sandboxes/{sandbox_id}/connect": [at(lambda o: o.sleeper, {"timeout": 3600})],
    "POST /v2/sandboxes/{sandbox_id}/connect": [at(box, {"timeout": 3600})],
    "GET /sandboxes/{sandbox_id}/metrics": [at(box)],
    "PUT /sandboxes/{sandbox_id}/network": [
        at(box, {"allowOut": ["a.test"], "denyOut": ["0.0.0.0/0"]})
    ],
    "POST /sandboxes/{sandbox_id}/snapshots": [at(awake)],
    "GET /snapshots": [listing(lambda o: o.snapshot)],
    "POST /volumes": [Route(lambda o: ({"json": {"name": o.plain_name()}},), filtered=True)],
    "GET /volumes/{volume_id}": [at(lambda o: o.volume)],
    "GET /volumes": [listing(lambda o: o.volume)],
    "DELETE /volumes/{volume_id}": [at(lambda o: o.new_volume())],
    "POST /templates/tags": [sent(lambda o: {"target": o.template, "tags": [o.name()]})],
    "DELETE /templates/tags": [sent(lambda o: {"name": o.template, "tags": [o.new_tag()]})],
    "GET /templates/aliases/{name}": [at(lambda o: o.build["template"])],
    "GET /v2/templates/{name}": [at(template)],
    "GET /templates/{name}/tags": [at(template)],
    "GET /v2/templates": [listing(template)],
    "GET /templates": [listing(template)],
    "GET /templates/{template_id}": [at(template)],
    "PATCH /templates/{name}": [at(template, {"public": True})],
    "PATCH /v2/templates/{name}": [at(template, {"public": False})],
    "DELETE /templates/{name}": [
        at(lambda o: o.new_build()["template_id"]),
        at(lambda o: o.new_snapshot()),
    ],
    "POST /v3/templates": [
        Route(
            lambda o: ({"json": {"name": o.new_build(o.plain_name())["template"]}},), filtered=True
        )
    ],
    "POST /v2/templates/{template_id}/builds/{build_id}": [
        Route(lambda o: of_build(o.new_build(), {"fromTemplate": "base"}))
    ],
    "GET /templates/{template_id}/builds/{build_id}/status": [Route(lambda o: of_build(o.build))],
    "GET /templates/{template_id}/builds/{build_id}/logs": [Route(lambda o: of_build(o.build))],
    "GET /templates/{template_id}/builds": [at(template)],
    "GET /templates/{template_id}/files/{name}": [Route(lambda o: (o.template, "abc", {}))],
    "PUT /templates/{template_id}/files/{name}": [
        Route(lambda o: (o.template, "abc", {}), token="upload")
    ],
    "GET /health": [inside(lambda _: {})],
    "GET /metrics": [inside(lambda _: {})],
    "GET /envs": [inside(lambda _: {})],
    "POST /files/compose": [
        unary(lambda o: {"source_paths": [o.new_file()], "destination": f"/tmp/{o.name()}"})
    ],
    "GET /files": [inside(lambda o: {"params": {"path": o.file}})],
    "POST /files": [inside(lambda o: {"files": {"file": (o.name(), b"data")}})],
    "POST /process.Process/Start": [streamed(lambda _: {"process": {"cmd": "true"}})],
    "POST /process.Process/Connect": [streamed(process, endless=True)],
    "POST /process.Process/List": [unary(lambda _: {})],
    "POST /process.Process/Update": [unary(lambda o: {"process": {"pid": o.terminal}, "pty": {}})],
    "POST /process.Process/SendInput": [unary(lambda o: process(o) | {"input": {"stdin": "YQ=="}})],
    "POST /process.Process/StreamInput": [streamed(lambda o: {"start": process(o)})],
    "POST /process.Process/CloseStdin": [unary(process)],
    "POST /process.Process/SendSignal": [
        unary(lambda o: process(o) | {"signal": "SIGNAL_SIGKILL"})
    ],
    "POST /filesystem.Filesystem/Stat": [unary(lambda o: {"path": o.file})],
    "POST /filesystem.Filesystem/MakeDir": [unary(lambda o: {"path": o.name()})],
    "POST /filesystem.Filesystem/Move": [
        unary(lambda o: {"source": o.new_file(), "destination": f"/tmp/{o.name()}"})
    ],
    "POST /filesystem.Filesystem/ListDir": [unary(lambda _: {"path": "/tmp"})],
    "POST /filesystem.Filesystem/Remove": [unary(lambda o: {"path": o.new_file()})],
    "POST /filesystem.Filesystem/WatchDir": [streamed(lambda _: {"path": "/tmp"}, endless=True)],
    "POST /filesystem.Filesystem/CreateWatcher": [unary(lambda _: {"path": "/tmp"})],
    "POST /filesystem.Filesystem/GetWatcherEvents": [unary(watcher)],
    "POST /filesystem.Filesystem/RemoveWatcher": [unary(watcher)],
    "POST /execute": [cell({"code": "1"})],
    "POST /contexts": [cell()],
    "GET /contexts": [cell()],
    "POST /contexts/{id}/restart": [cell(None, "a")],
    "DELETE /contexts/{id}": [cell(None, "a")],
    "GET /volumecontent/{volume_id}/path": [contents(volume_file)],
    "PATCH /volumecontent/{volume_id}/path": [contents(volume_file, {"mode": 0o600})],
    "DELETE /volumecontent/{volume_id}/path": [contents(volume_file)],
    "GET /volumecontent/{volume_id}/dir": [contents(lambda _: "/")],
    "POST /volumecontent/{volume_id}/dir": [contents(fresh)],
    "GET /volumecontent/{volume_id}/file": [contents(volume_file)],
    "PUT /volumecontent/{volume_id}/file": [contents(fresh)],
}


def token_of(tenant, kind, key=None, spare=False):
    """With `spare`, for a volume or template that costs no VM."""
    if kind == "volume":
        volume = tenant.volume if spare else tenant.mounted_volume
        return tenant.e2b("GET", f"/volumes/{volume}", key)["token"]
    if kind == "upload":
        name = tenant.new_build()["template_id"] if spare else tenant.template
        url = tenant.e2b("GET", f"/templates/{name}/files/abc", key)["url"]
        return parse_qs(urlsplit(url).query)["token"][0]
    handle = tenant.e2b("POST", f"/sandboxes/{tenant.box}/connect", key, json={"timeout": 3600})
    return handle["envdAccessToken"]


def send(owner, name, case, request, credential):
    """Presents a key or token in every way that the route might take it."""
    (method, path), (*parameters, options) = name.split(), request
    parts = iter(parameters)
    path = "/".join(next(parts) if part[:1] == "{" else part for part in path.split("/"))
    headers = {"authorization": f"Bearer {credential}", "x-api-key": credential}
    if case.token == "access":
        headers |= {"x-access-token": credential, "e2b-sandbox-id": owner.box}
    options = options | {"headers": options.get("headers", {}) | headers}
    if case.token == "upload":
        options["params"] = {"token": credential}
    with owner.installation.http.stream(method, path, **options) as reply:
        body = next(reply.iter_bytes()) if case.endless else reply.read()
    error = "" if reply.is_success else str(reply.status_code)
    if reply.headers.get("content-type") == STREAM and b'{"error"' in body:
        error = json.loads(body[body.index(b'{"error"') :])["error"]["code"]
    return Answer(error, body.decode(errors="replace"))
