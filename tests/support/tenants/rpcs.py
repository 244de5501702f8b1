"""The cases of every RPC. Each makes a request's fields from the owner's records."""

import base64
from collections.abc import Callable
from typing import NamedTuple

from caisson_lib.model.scopes import tenant_of


class Case(NamedTuple):
    """By default it names a record, which must look absent to a stranger."""

    fields: Callable
    # It names a scope, or needs the root's, so the refusal can say so.
    denied: bool = False
    # It names nothing, so it works for anyone. Only the owner may be shown the owner's records.
    filtered: bool = False
    for_root: bool = False
    endless: bool = False
    # The owner's call takes a VM's work, so it is made over one transport only.
    costly: bool = False
    # The owner's call passes every check, and then fails in these words for want of something else.
    lacks: str = ""
    # It works for anyone, and tells a stranger that the record does not exist in these words.
    absence: str = ""


def boxed(more=lambda _: {}, **options):
    return Case(lambda o: {"sandbox_id": o.box, **more(o)}, **options)


def scoped(more=lambda _: {}, **options):
    return Case(lambda o: {"scope": o.scope, **more(o)}, denied=True, **options)


def listing(make):
    return Case(lambda o: make(o) and {}, filtered=True)


def moved(*moves, more=lambda _: {}):
    return Case(lambda o: {**more(o), "sandbox_id": o.sleeper_after(*moves)}, costly=True)


def create(more, **options):
    return Case(more, costly=True, **options)


def start_build(owner):
    return {"build_id": owner.new_build()["id"], "recipe": {"template": "base"}}


def repeated_volume(owner):
    fields = {"name": owner.plain_name(), "size_mib": 16}
    fields["idempotency_key"] = fields["name"]
    owner.marks.add(owner.ask("CreateVolume", **fields)["volume"]["id"])
    return fields


def upload(owner):
    return {"template": owner.template, "name": "abc"}


def a_file(owner):
    return {"path": owner.file}


def with_traffic(owner):
    return owner.traffic and {"sandbox_id": owner.box}


def new_link(form):
    return lambda o: {"link": o.ask("GetPortAccess", sandbox_id=o.box, port=80)[form]}


def tmp(_):
    return {"path": "/tmp"}


def named_secret(owner):
    return {"name": owner.secret}


def rotation(owner):
    return {"name": owner.new_secret(), "value": "another-value"}


EMPTY_TAR = base64.b64encode(bytes(1024)).decode()
JUPYTER = "ipykernel"
EXPLAIN = {"url": "https://a.test/"}
ROOT_ONLY = Case(lambda _: {}, denied=True, for_root=True)
NO_WORKER = ROOT_ONLY._replace(fields=lambda _: {"id": "absent"}, lacks="no worker")

CASES = {
    "CreateSandbox": [
        scoped(costly=True),
        create(lambda o: {"template": o.snapshot}),
        create(lambda o: {"template": o.template}),
        create(lambda o: {"volumes": [{"volume": o.volume, "path": "/v", "read_only": True}]}),
        create(lambda o: {"secrets": [o.secret], "policy": {"allow": [{"host": "a.test"}]}}),
        create(lambda o: {"policy": {"allow": [{"host": "a.test"}], "header_set": o.header_set}}),
    ],
    "GetSandbox": [boxed()],
    "ListSandboxes": [listing(lambda o: o.box)],
    "UpdateSandbox": [boxed(lambda _: {"timers": {"lifetime_seconds": 86400}})],
    "RenewLease": [boxed()],
    "PauseSandbox": [moved("ResumeSandbox")],
    "SuspendSandbox": [moved()],
    "ResumeSandbox": [moved("SuspendSandbox")],
    "RollbackSandbox": [moved(more=lambda o: {"snapshot": o.snapshot})],
    "ResizeSandbox": [moved()],
    "ForkSandbox": [moved(more=lambda _: {"count": 1})],
    "DeleteSandbox": [Case(lambda o: {"sandbox_id": o.new_sandbox()}, costly=True)],
    "GetSandboxMetrics": [boxed()],
    "ListQueue": [listing(lambda o: o.waiting)],
    "WatchEvents": [boxed(), listing(lambda o: o.box)],
    "CreateSnapshot": [moved()],
    "ListSnapshots": [
        listing(lambda o: o.snapshot),
        Case(lambda o: o.snapshot and {"sandbox_id": o.sleeper}, filtered=True),
    ],
    "DeleteSnapshot": [Case(lambda o: {"snapshot": o.new_snapshot()}, costly=True)],
    "CreateVolume": [Case(repeated_volume, filtered=True)],
    "GetVolume": [Case(lambda o: {"name": o.volume})],
    "ListVolumes": [listing(lambda o: o.volume)],
    "SaveVolume": [Case(lambda o: {"name": o.volume})],
    "DeleteVolume": [Case(lambda o: {"name": o.new_volume()})],
    "ListRecordings": [listing(lambda o: o.recording)],
    "DeleteRecording": [Case(lambda o: {"name": o.new_recording()})],
    "ListTemplates": [listing(lambda o: o.template)],
    "PrepareTemplate": [Case(lambda o: {"name": o.template})],
    "GetTemplate": [
        Case(lambda o: {"name": o.template}),
        Case(lambda o: {"name": o.build["template"]}),
    ],
    "DeleteTemplate": [Case(lambda o: {"name": o.new_build()["template_id"]})],
    "ShareTemplate": [Case(lambda o: {"name": o.template, "shared": True})],
    "TagTemplate": [Case(lambda o: {"name": o.template, "tags": [o.name()]})],
    "UntagTemplate": [Case(lambda o: {"name": o.template, "tags": [o.new_tag()]})],
    "CreateBuild": [scoped(lambda o: {"template": o.name()})],
    "StartBuild": [Case(start_build, costly=True)],
    "GetBuild": [Case(lambda o: {"build_id": o.build["id"]})],
    "ListBuilds": [listing(lambda o: o.build), Case(lambda o: {"template": o.template})],
    "ReadBuildLog": [Case(lambda o: {"build_id": o.build["id"]})],
    "CancelBuild": [Case(lambda o: {"build_id": o.new_build()["id"]})],
    "FindUpload": [Case(upload)],
    "WriteUpload": [Case(upload)],
    "ListWorkers": [ROOT_ONLY],
    "CreateJoinToken": [ROOT_ONLY._replace(lacks="no worker can join")],
    # Draining the only worker would starve the other cases. The cluster tests do these for real.
    "DrainWorker": [NO_WORKER],
    "UndrainWorker": [ROOT_ONLY._replace(fields=lambda _: {"id": "local"})],
    "RemoveWorker": [NO_WORKER._replace(lacks="is one host")],
    "VerifyStore": [ROOT_ONLY._replace(costly=True)],
    "UpgradeStore": [ROOT_ONLY],
    "SetQuota": [Case(lambda o: {"scope": o.new_scope(), "clear": True}, denied=True)],
    "GetUsage": [scoped()],
    "ListUsage": [scoped(), listing(lambda o: o.new_scope())],
    "StartProcess": [boxed(lambda _: {"command": {"argv": ["true"]}})],
    "AttachProcess": [boxed(lambda o: {"pid": o.new_process("true")})],
    "ReadLog": [boxed(lambda o: {"pid": o.new_process("echo", "hi")})],
    "ListProcesses": [boxed()],
    "SendInput": [boxed(lambda o: {"pid": o.new_process(), "close": True})],
    "SignalProcess": [boxed(lambda o: {"pid": o.new_process(), "signal": 9})],
    "ResizeTerminal": [boxed(lambda o: {"pid": o.terminal, "size": {"columns": 9, "rows": 9}})],
    "ReadFile": [boxed(a_file)],
    "WriteFile": [boxed(a_file)],
    "ReadFolder": [boxed(tmp)],
    "WriteFolder": [boxed(lambda o: tmp(o) | {"data": EMPTY_TAR})],
    "ListFiles": [boxed(tmp)],
    "StatFile": [boxed(a_file)],
    "MakeFolder": [boxed(lambda o: {"path": o.name()})],
    "MoveFile": [boxed(lambda o: {"path": o.new_file(), "destination": f"/tmp/{o.name()}"})],
    "ChangeFile": [boxed(lambda o: a_file(o) | {"mode": 0o600})],
    "RemoveFile": [boxed(lambda o: {"path": o.new_file()})],
    "WatchFiles": [boxed(tmp, endless=True)],
    "CreateWatcher": [boxed(tmp)],
    "PollWatcher": [boxed(lambda o: {"watcher_id": o.new_watcher()})],
    "DeleteWatcher": [boxed(lambda o: {"watcher_id": o.new_watcher()})],
    "OpenTunnel": [boxed(lambda o: {"port": o.port})],
    "RunCode": [boxed(lambda _: {"code": "1"}, lacks=JUPYTER)],
    "CreateContext": [boxed(lacks=JUPYTER)],
    "ListContexts": [boxed(lacks=JUPYTER)],
    "RestartContext": [boxed(lambda _: {"context_id": "a"}, lacks=JUPYTER)],
    "DeleteContext": [boxed(lambda _: {"context_id": "a"}, lacks=JUPYTER)],
    "GetPortAccess": [boxed(lambda _: {"port": 80})],
    "ListLinks": [boxed()],
    "RevokeLink": [boxed(new_link("link_id")), boxed(new_link("link"))],
    "CreateKey": [scoped()],
    "ListKeys": [scoped(), listing(lambda o: o.new_key())],
    "RevokeKey": [Case(lambda o: {"key_id": o.new_key()["key"]["id"]})],
    "CreateScope": [Case(lambda o: {"scope": f"{o.scope}/{o.name()}"}, denied=True)],
    "SetScope": [Case(lambda o: {"scope": o.new_scope(), "api_rate": ""}, denied=True)],
    "GetScope": [scoped()],
    "ListScopes": [scoped(), listing(lambda o: o.new_scope())],
    "DeleteScope": [Case(lambda o: {"scope": o.new_scope()}, denied=True)],
    "SetSecret": [scoped(lambda o: rotation(o) | {"binding": {"hosts": ["a.test"]}})],
    "RotateSecret": [scoped(rotation), Case(rotation)],
    "ShareSecret": [scoped(named_secret), Case(named_secret)],
    "GetSecret": [scoped(named_secret), Case(named_secret)],
    "ListSecrets": [scoped(), listing(lambda o: o.secret)],
    "DeleteSecret": [
        scoped(lambda o: {"name": o.new_secret()}),
        Case(lambda o: {"name": o.new_secret()}),
    ],
    "CreateHeaderSet": [
        scoped(lambda _: {"headers": [{"host": "a.test", "name": "x-key", "value": "a-value"}]})
    ],
    "RotateRootKey": [ROOT_ONLY],
    "RotateDataKey": [ROOT_ONLY._replace(fields=lambda o: {"scope": tenant_of(o.scope)})],
    "EraseTenant": [
        ROOT_ONLY._replace(fields=lambda o: {"scope": tenant_of(o.scope)}, lacks="confirm it")
    ],
    "ReadAudit": [scoped(), Case(with_traffic, filtered=True), listing(lambda o: o.secret)],
    "SearchAudit": [scoped(), Case(with_traffic, filtered=True), listing(lambda o: o.secret)],
    # It answers with a count alone, and has a test of its own.
    "VerifyAudit": [],
    "ExplainPolicy": [
        scoped(lambda _: EXPLAIN),
        Case(lambda o: EXPLAIN | {"secrets": [o.secret]}, absence="No secret of this name"),
    ],
    "SuggestPolicy": [Case(with_traffic, filtered=True)],
}

# Requests that are sound for the stranger's own record, but borrow one of the owner's.
BORROWINGS = {
    "RollbackSandbox": lambda own, o: {"sandbox_id": own.box, "snapshot": o.snapshot},
    "UpdateSandbox": lambda own, o: {
        "sandbox_id": own.box,
        "policy": {"allow": [{"host": "a.test"}], "header_set": o.header_set},
    },
}
