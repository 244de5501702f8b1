"""kill -9 of each service, and of PostgreSQL, at each step of each transition.

One sandbox is parked at every step, so that one kill hits them all. Their calls are not retried,
which leaves it to Caisson to end each in the old state or the new. Those that survive one kill go
on to the next, which spares starting them again.
"""

import os
import re
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import caisson_scheduler
from caisson import Client, Sandbox, errors
from tests.support.installation import NAMES, wait_for
from tests.support.size import size
from tests.system.lifecycle.host import (
    MARK_FILES,
    checkpointed,
    each,
    emptied_afterwards,
    kinds,
    mark,
    marks,
    reaches,
)
from tests.system.lifecycle.resizing import has_disk

ALLOW = ["example.test"]
DATA = ["/data/mark"]


def steps(prefix, names):
    return [f"{prefix}.{name}" for name in names.split()]


VMM_START = steps("vmm.start", "unpacked prepared launched")
VMM_SNAPSHOT = steps("vmm.snapshot", "stopped captured stored")
CAPTURE = steps("scheduler.capture", "named stored")
REPLACE = steps("vmm.start", "fallback_kept replaced")
RESTORE = steps("scheduler.restore", "begun granted started")
CHECKPOINT = steps("scheduler.checkpoint", "named stored")
RECOVER = steps("scheduler.recover", "begun named stored salvaged")
RESIZE = steps("scheduler.resize", "begun grown stored")
ERASE = steps("scheduler.erase", "begun emptied destroyed")


class Transition:
    """One call on a sandbox of its own. `check` is told if the call is known to have worked."""

    old = new = "running"

    def __init__(self, host, step, name):
        self.host, self.step, self.name = host, step, name
        self.box = None

    def __repr__(self):
        return f"{type(self).__name__} at {self.step}"

    def create(self):
        return self.host.create(allow=ALLOW, labels={"case": self.name})

    def prepare(self):
        self.box = self.box or self.create()
        self.written = mark(self.box)

    def check(self, worked):
        self.box.set_timers()  # It waits its turn, so what came before it has ended.
        assert self.box.info.state in ({self.new} if worked else {self.old, self.new}), self
        self.check_contents(worked)

    def check_contents(self, worked):
        assert marks(self.box) == {self.written}, self

    def made(self):
        return Sandbox.list(labels={"case": self.name}, client=self.host.client)


class Create(Transition):
    steps = (*steps("scheduler.create", "begun granted started"), *VMM_START, "netgw.create.taken")

    def prepare(self):
        pass

    def call(self, client, _):
        Sandbox.create(allow=ALLOW, labels={"case": self.name}, client=client)

    def check(self, worked):
        wait_for(lambda: all(box.info.state == "running" for box in self.made()), self)
        assert len(self.made()) in ({1} if worked else {0, 1}), self
        assert all(box.files.exists("/") for box in self.made()), self


class Pause(Transition):
    steps = (*steps("scheduler.pause", "begun paused"), "vmm.pause.done")
    new = "paused"

    def call(self, _, box):
        box.pause()


class Unpause(Transition):
    steps = (*steps("scheduler.unpause", "begun unpaused"), "vmm.unpause.done")
    old = "paused"

    def prepare(self):
        super().prepare()
        self.box.pause()

    def call(self, _, box):
        box.resume()


class WithVolume(Transition):
    def create(self):
        volume = self.host.client.volumes.create(self.name, size=16)
        return self.host.create(allow=ALLOW, volumes={"/data": volume})

    def prepare(self):
        super().prepare()
        self.in_volume = mark(self.box, DATA)


class Suspend(WithVolume):
    steps = (
        *steps("scheduler.suspend", "begun named stored recorded destroyed"),
        *VMM_SNAPSHOT,
        "vmm.destroy.removed",
    )
    new = "suspended"

    def call(self, _, box):
        box.suspend()

    def check_contents(self, worked):
        assert (marks(self.box), marks(self.box, DATA)) == ({self.written}, {self.in_volume}), self


class Resume(Transition):
    steps = (*RESTORE, *VMM_START)
    old = "suspended"

    def prepare(self):
        super().prepare()
        self.box.suspend()

    def call(self, _, box):
        box.resume()


class Rollback(Transition):
    steps = (*RESTORE, *VMM_START, *REPLACE)

    def prepare(self):
        super().prepare()
        self.box.snapshot()
        self.later = mark(self.box)
        self.earlier_events = len(kinds(self.box))

    def call(self, _, box):
        box.rollback()

    def check_contents(self, worked):
        rolled_back = "rolled_back" in kinds(self.box)[self.earlier_events :]
        assert rolled_back or not worked, self
        assert marks(self.box) == {self.written if rolled_back else self.later}, self


class ColdResume(WithVolume):
    steps = size(usual=(), full=(*REPLACE, "vmm.start.launched"))  # Each is a whole boot or two.

    def prepare(self):
        super().prepare()
        self.box.run("sync", check=True)
        os.kill(self.host.vm_pid(self.box), signal.SIGKILL)
        reaches(self.box, "lost")

    def call(self, _, box):
        box.resume(cold=True)

    def check_contents(self, worked):
        found = marks(self.box, MARK_FILES[:1]), marks(self.box, DATA)
        assert found == ({self.written}, {self.in_volume}), self


class Grow(Transition):
    steps = size(usual=(), full=(*RESIZE[:2], *steps("vmm.grow", "recorded extended")))
    cold, more_mib = False, 128

    def prepare(self):
        super().prepare()
        self.before = self.box.refresh().shape.disk_mib

    def call(self, _, box):
        box.resize(disk=self.before + self.more_mib, cold=self.cold)

    def check_contents(self, worked):
        assert has_disk(self.box, self.before + self.more_mib), self
        assert marks(self.box, MARK_FILES[: 1 if self.cold else 2]) == {self.written}, self


class Shrink(Grow):
    steps = size(usual=(), full=(RESIZE[2], "vmm.start.copied", "vmm.start.replaced"))
    cold, more_mib = True, -16


class Recover(WithVolume):
    """No call asks for it, so it must happen whatever is killed."""

    steps = size(
        usual=(), full=(*RECOVER, "vmm.snapshot.stored", "scheduler.restore.started", *REPLACE)
    )

    def prepare(self):
        super().prepare()
        self.box.set_timers(checkpoint_every=1)
        self.keep_checkpoint()
        # It waits for a checkpoint under way, which would stop at another call's step.
        self.box.snapshot(temporary=True)
        mark(self.box)

    def keep_checkpoint(self):
        checkpointed(self.box)
        self.box.set_timers(checkpoint_every="1d")
        self.recoveries = kinds(self.box).count("recovered")

    def call(self, _, box):
        os.kill(self.host.vm_pid(box), signal.SIGKILL)
        self.comes_back(box)

    def comes_back(self, box):
        wait_for(lambda: kinds(box).count("recovered") > self.recoveries, self)

    def check(self, worked):
        self.comes_back(self.box)
        assert (marks(self.box), marks(self.box, DATA)) == ({self.written}, {self.in_volume}), self
        (event,) = [e for e in self.box.events() if e.kind == "recovered"][self.recoveries :]
        kept = [each for each in self.host.client.snapshots.list(self.box.id) if each.salvaged]
        assert len(kept) == 1 and kept[0].id in event.detail, self


class Checkpoint(Recover):
    steps = size(usual=(), full=(*CHECKPOINT, *VMM_SNAPSHOT))

    def prepare(self):
        WithVolume.prepare(self)
        self.earlier_events = len(kinds(self.box))

    def call(self, _, box):
        box.set_timers(checkpoint_every=1)
        checkpointed(box)

    def check(self, worked):
        self.keep_checkpoint()
        assert "lost" not in kinds(self.box)[self.earlier_events :], self
        os.kill(self.host.vm_pid(self.box), signal.SIGKILL)
        super().check(worked)


class Save(WithVolume):
    steps = ("scheduler.save.stored",)

    def call(self, client, _):
        client.volumes.save(self.name)

    def check_contents(self, worked):
        reader = self.host.create(volumes={"/data": f"{self.name}:ro"})
        assert marks(reader, DATA) == {self.in_volume}, self


class Snapshot(Transition):
    steps = (*steps("scheduler.snapshot", "begun captured"), *CAPTURE, *VMM_SNAPSHOT)

    def call(self, _, box):
        box.snapshot()

    def check_contents(self, worked):
        super().check_contents(worked)
        taken = self.host.client.snapshots.list(self.box.id)
        assert len(taken) in ({1} if worked else {0, 1}), self
        if taken:
            self.box.rollback()
            super().check_contents(worked)


class Fork(Transition):
    steps = (
        *steps("scheduler.fork", "begun captured started"),
        "scheduler.capture.stored",
        "scheduler.create.started",
    )

    def prepare(self):
        super().prepare()
        # A second copy would run on past a step of the first's, and stop at another call's.
        self.count = 2 if self.step == "scheduler.fork.started" else 1

    def call(self, _, box):
        box.fork(self.count)

    def check_contents(self, worked):
        family = self.made()
        assert len(family) - 1 in ({self.count} if worked else {0, self.count}), self
        assert all(marks(box) == {self.written} for box in family), self


class Update(Transition):
    steps = steps("scheduler.update", "begun granted bound")

    def prepare(self):
        super().prepare()
        self.box.set_policy(allow=ALLOW)

    def call(self, _, box):
        box.set_policy(allow=["other.test"])

    def check_contents(self, worked):
        super().check_contents(worked)
        (rule,) = self.box.info.policy.allow
        assert rule.host in ({"other.test"} if worked else {"other.test", *ALLOW}), self


class Delete(WithVolume):
    steps = (
        *steps("scheduler.delete", "begun named destroyed revoked"),
        *steps("vmm.destroy", "saved removed"),
        "netgw.delete.forgotten",
    )

    def call(self, _, box):
        box.delete()

    def check(self, worked):
        wait_for(lambda: self.box.refresh().state == "deleted", self)
        reader = self.host.create(volumes={"/data": f"{self.name}:ro"})
        assert marks(reader, DATA) == {self.in_volume}, self
        self.box = None


class MakeVolume(Transition):
    steps = steps("scheduler.volume", "named formatted")

    def prepare(self):
        pass

    def call(self, client, _):
        client.volumes.create(self.name, size=16)

    def check(self, worked):
        if worked or self.name in {volume.name for volume in self.host.client.volumes.list()}:
            mark(self.host.create(volumes={"/data": self.name}), DATA)


class Erase(Transition):
    """Once it has begun, it must end whatever is killed."""

    steps = size(usual=(), full=ERASE)

    def tenant(self, token=None):
        token = token or self.host.client.keys.create(scope=self.name, role="admin").token
        return Client(self.host.installation.url, token)

    def prepare(self):
        self.host.client.scopes.create(self.name)
        self.token = self.host.client.keys.create(scope=self.name, role="admin").token
        with self.tenant(self.token) as client:
            volumes = {"/data": client.volumes.create(self.name, size=16)}
            Sandbox.create(labels={"case": self.name}, volumes=volumes, client=client).snapshot()

    def call(self, client, _):
        client.scopes.erase(self.name, confirm=self.name)

    def has_ended(self):
        """Until then the tenant can make nothing, and a new key of it may be revoked."""
        refusals = errors.WrongStateError, errors.UnauthenticatedError, errors.SnapshotCorruptError
        with suppress(*refusals), self.tenant() as client:
            client.volumes.delete(client.volumes.create("later", size=16).name)
            return True
        return False

    def check(self, worked):
        wait_for(self.has_ended, self)
        with self.tenant(self.token) as client, pytest.raises(errors.UnauthenticatedError):
            client.volumes.list()
        with self.tenant() as client:
            assert not (self.made() or client.volumes.list() or client.snapshots.list()), self


TRANSITIONS = [
    *(Create, Pause, Unpause, Suspend, Resume, Rollback, ColdResume, Save),
    *(Snapshot, Fork, Update, Delete, MakeVolume, Recover, Checkpoint, Erase, Grow, Shrink),
]
VICTIMS = size(usual=[NAMES], full=[(name,) for name in NAMES])
# Steps of background work, which test_churn.py and the tests of builds kill at.
BACKGROUND = [
    "scheduler.build.stored",
    *steps("scheduler.refill", "begun started"),
    *steps("scheduler.gc", "marked removed"),
]
# tests/system/upgrade kills at this.
UPGRADE = ["scheduler.upgrade.rewritten"]


def worked(call):
    try:
        call.result()
    except errors.UnavailableError:
        return False
    return True


@pytest.fixture(scope="module")
def host(own_installation):
    with emptied_afterwards(own_installation) as host:
        yield host


@pytest.fixture(scope="module")
def cases(host):
    pairs = [(kind, step) for kind in TRANSITIONS for step in kind.steps]
    return [kind(host, step, f"case{number}") for number, (kind, step) in enumerate(pairs)]


@pytest.mark.slow
@pytest.mark.parametrize("victims", VICTIMS, ids="+".join)
def test_a_kill_at_any_step_leaves_each_sandbox_whole(host, cases, victims):
    installation = host.installation
    host.delete_everything(but=[case.box for case in cases if case.box])
    each(lambda case: case.prepare(), cases)
    calls = []
    with (
        Client(installation.url, installation.api_key, retry_for=0) as client,
        ThreadPoolExecutor(len(cases)) as threads,
        ExitStack() as parked,
    ):
        for case in cases:
            box = case.box and Sandbox.connect(case.box.id, client=client)
            parked.enter_context(installation.failpoint(case.step))
            calls.append(call := threads.submit(case.call, client, box))
            # A step that is armed again is reached when its file has been taken.
            armed = Path(installation.env["CAISSON_TEST_FAILPOINTS"], case.step)
            wait_for(lambda: not armed.exists() or call.done(), case)  # noqa: B023
            assert not call.done(), f"{case} was never reached: {call.exception()}"
        with ExitStack() as dead:
            for victim in victims:
                dead.enter_context(installation.failpoint(f"supervisor.start.{victim}"))
                installation.kill(victim)
            parked.close()
    installation.wait_ready()
    outcomes = list(map(worked, calls))
    each(lambda pair: pair[0].check(pair[1]), zip(cases, outcomes, strict=True))
    live = host.sandboxes()
    assert Counter(box.info.state for box in live).keys() == {"running"}
    wait_for(lambda: host.machines() == {box.id for box in live}, "orphans to be destroyed")


def test_every_step_of_the_scheduler_is_killed_at():
    sources = Path(caisson_scheduler.__file__).parent.rglob("*.py")
    named = {name for path in sources for name in re.findall(r'point\("(.+)"', path.read_text())}
    covered = {step for kind in TRANSITIONS for step in kind.steps}
    covered |= {
        *BACKGROUND,
        *UPGRADE,
        *size(usual=(*CHECKPOINT, *RECOVER, *ERASE, *RESIZE), full=()),
    }
    assert named == {step for step in covered if step.startswith("scheduler.")}
