"""A tenant's admin key, and its records, each made when first wanted."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property

from caisson_lib.model.scopes import lineage
from tests.support.installation import wait_for
from tests.support.tenants.calls import BY_NAME

PORT = 8000
_VOLATILE = ("consumed", "until", "stored_bytes", "stored_time")
_LISTS = [
    name
    for name, rpc in BY_NAME.items()
    if name.startswith("List") and "{" not in rpc.route.path and name != "ListWorkers"
]


class Tenant:
    """`marks` has all its ids, and the word that is in all its names. No other may see them."""

    def __init__(self, installation, calls, scope, word):
        self.installation, self.calls, self.scope, self.word = installation, calls, scope, word
        self.marks = {word}
        self._numbers = itertools.count()
        for path in reversed(lineage(scope)[:-1]):
            installation.http.post("/v1/scopes/create", json={"scope": path}).raise_for_status()
        issued = installation.http.post("/v1/keys", json={"scope": scope, "role": "ROLE_ADMIN"})
        self.key = issued.raise_for_status().json()["token"]

    def ask(self, rpc, /, **fields):
        answer = self.calls.rest(self.key, rpc, fields)
        assert not answer.error, (rpc, answer.text)
        return json.loads(answer.text) if answer.text.startswith("{") else answer.text

    def e2b(self, method, path, key=None, **options):
        headers = {"authorization": f"Bearer {key or self.key}"}
        reply = self.installation.http.request(method, path, headers=headers, **options)
        return reply.raise_for_status().json()

    def _made(self, record):
        self.marks.add(record["id"])
        return record["id"]

    def name(self):
        return f"{self.word}-{next(self._numbers)}"

    def plain_name(self):
        """For what a stranger can make too, in its own scope."""
        return f"plain-{next(self._numbers)}"

    def holdings(self):
        """Its records and the end of its audit log, which any change would show in."""
        found = [self.ask(name) for name in _LISTS]
        steady = json.loads(
            json.dumps(found), object_hook=lambda d: {k: d[k] for k in d if k not in _VOLATILE}
        )
        # The cursor moves with every tenant's records.
        return steady, re.sub(r'"cursor": "\d+"', "", self.ask("ReadAudit", last=1))

    def new_sandbox(self, **fields):
        labels, timers = {"of": self.word}, {"idle_pause_seconds": 0, "idle_suspend_seconds": 0}
        return self._made(
            self.ask("CreateSandbox", labels=labels, timers=timers, **fields)["sandbox"]
        )

    @cached_property
    def box(self):
        """It runs throughout."""
        return self.new_sandbox()

    @cached_property
    def traffic(self):
        """The audit log has a lookup by `box`, which its gateway refused."""
        command = {"argv": ["getent", "hosts", host := f"{self.word}.test"]}
        self.ask("StartProcess", sandbox_id=self.box, command=command)
        return wait_for(lambda: host in self.ask("ReadAudit", sandbox_id=self.box), "its record")

    @cached_property
    def sleeper(self):
        """For the calls that change a sandbox's state."""
        return self.new_sandbox()

    def sleeper_after(self, *moves):
        for move in moves:
            self.ask(move, sandbox_id=self.sleeper)
        return self.sleeper

    def _strays(self):
        kept = {vars(self).get(name) for name in ("box", "sleeper", "mounter")}
        listed = self.ask("ListSandboxes")["sandboxes"]
        return [
            each["id"]
            for each in listed
            if each["id"] not in kept and each["state"] != "SANDBOX_STATE_DELETED"
        ]

    @cached_property
    def waiting(self):
        """A create that waits until `tidy`, since a volume has some of the quota that it needs."""
        self.ask("CreateScope", scope=(path := f"{self.scope}/{self.name()}"))
        self.ask("SetQuota", scope=path, quota={"storage_mib": 1024})
        key = self.new_key(scope=path, role="ROLE_USE")["token"]
        assert not self.calls.rest(key, "CreateVolume", {"name": self.name(), "size_mib": 16}).error
        asked = {"scope": path, "shape": {"memory_mib": 512, "disk_mib": 512}, "wait_seconds": 600}
        call = self.calls.begin(self.key, "CreateSandbox", asked)
        wait_for(lambda: self.ask("ListQueue")["calls"], "the create to wait")
        return call

    def tidy(self):
        if call := vars(self).pop("waiting", None):
            call.cancel()
            wait_for(lambda: not self.ask("ListQueue")["calls"], "the create to leave")
        for sandbox_id in self._strays():
            self.ask("DeleteSandbox", sandbox_id=sandbox_id)

    def close(self):
        for name in ("box", "sleeper", "mounter"):
            vars(self).pop(name, None)
        self.tidy()

    def new_snapshot(self):
        taken = self.ask("CreateSnapshot", sandbox_id=self.sleeper, name=self.name())
        return self._made(taken["snapshot"])

    snapshot = cached_property(new_snapshot)

    def new_volume(self):
        return self._made(self.ask("CreateVolume", name=self.name(), size_mib=16)["volume"])

    volume = cached_property(new_volume)

    @cached_property
    def mounted_volume(self):
        """Its contents are reached through a sandbox that is there already."""
        volume = self.new_volume()
        self.mounter = self.new_sandbox(volumes=[{"volume": volume, "path": "/mnt/v"}])
        return volume

    def new_recording(self):
        self.ask("UpdateSandbox", sandbox_id=self.box, policy={"record": (name := self.name())})
        self.ask("UpdateSandbox", sandbox_id=self.box, policy={})
        return name

    recording = cached_property(new_recording)

    def new_build(self, name=None):
        build = self.ask("CreateBuild", template=name or self.name())["build"]
        self.marks |= {build["id"], build["template_id"]}
        return build

    @cached_property
    def build(self):
        """One that is ready."""
        build = self.new_build()
        self.ask("StartBuild", build_id=build["id"], recipe={"template": "base"})
        assert self.ended(build["id"])["state"] == "BUILD_STATE_READY"
        return build

    def ended(self, build_id):
        self.ask("ReadBuildLog", build_id=build_id, follow=True)
        return self.ask("GetBuild", build_id=build_id)["build"]

    @property
    def template(self):
        return self.build["template_id"]

    def new_tag(self):
        self.ask("TagTemplate", name=self.template, tags=[tag := self.name()])
        return tag

    def cancel_builds(self):
        for build in self.ask("ListBuilds")["builds"]:
            if build["state"] == "BUILD_STATE_BUILDING":
                self.ask("CancelBuild", build_id=build["id"])
                wait_for(lambda: not self._strays(), "the build's sandbox to go")

    def new_key(self, **fields):
        issued = self.ask("CreateKey", name=self.name(), **fields)
        self._made(issued["key"])
        return issued

    def new_scope(self):
        path = f"{self.scope}/{self.name()}"
        self.ask("CreateScope", scope=path)
        self.ask("SetScope", scope=path, api_rate="1/s")
        self.ask("SetQuota", scope=path, quota={"cpus": 1})
        return path

    def new_secret(self):
        name = self.name().upper().replace("-", "_")
        self.ask("SetSecret", name=name, value="a-secret-value", binding={"hosts": ["a.test"]})
        self.marks.add(name)
        return name

    secret = cached_property(new_secret)

    @cached_property
    def header_set(self):
        headers = [{"host": "a.test", "name": "x-key", "value": "a-header-value"}]
        made = self.ask("CreateHeaderSet", headers=headers)
        return next(iter(made.values()))

    def new_file(self, folder="/tmp"):
        self.ask("WriteFile", sandbox_id=self.box, path=(path := f"{folder}/{self.name()}"))
        return path

    file = cached_property(new_file)

    def new_process(self, *argv, **command):
        command = {"argv": argv or ["cat"], "open_stdin": True, **command}
        events = self.ask("StartProcess", sandbox_id=self.box, command=command, detach=True)
        return json.loads(events.splitlines()[0].removeprefix("data: "))["event"]["started"]

    @cached_property
    def terminal(self):
        return self.new_process(terminal={"columns": 80, "rows": 24}, open_stdin=False)

    @cached_property
    def port(self):
        self.new_process("python3", "-m", "http.server", str(PORT), "--bind", "127.0.0.1")
        tunnel = {"sandbox_id": self.box, "port": PORT}
        wait_for(lambda: not self.calls.rest(self.key, "OpenTunnel", tunnel).error, "the server")
        return PORT

    def new_watcher(self):
        return self.ask("CreateWatcher", sandbox_id=self.box, path="/tmp")["watcher_id"]

    def poke(self, read):
        """Changes a file, unless and until `read` returns."""
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(read)
            while not wait([reading], 0.5).done:
                self.new_file()
            return reading.result()
