"""`caisson doctor --trial`, on a sound installation and on broken ones."""

import json
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from caisson_host.trial.folder import Folder
from caisson_host.trial.steps import STEPS
from tests.support.installation import NAMES, Installation, wait_for
from tests.support.loopback import loopback_cluster
from tests.support.size import size
from tests.support.worker import SHAPE

pytestmark = pytest.mark.vm

ALL_STEPS = ("start", *STEPS, "clean up")
SMALL = {"scheduler": {"default_memory_mib": SHAPE.memory_mib, "default_disk_mib": SHAPE.disk_mib}}
# Each way to break it, with the step that must fail and what that must say.
BREAKS = [
    ("zeros_are_holes", "fork", "memory of the fork is wrong in pages that were zeroed"),
    ("does_not_start", "start", "vault did not start: the vault is broken"),
    ("attaches_no_secret", "gateway", "did not attach the secret"),
    ("allows_every_host", "gateway", "reached a host that is not allowed"),
    ("cannot_store", "suspend", "Input/output error: 'https://***@disk.test'"),
    ("resumes_cold", "resume", "No command with pid"),
]


@pytest.fixture
def user():
    with Installation(SMALL, start=False) as stopped:
        yield stopped


def leftovers(user):
    """Those of the trial's installation, which lies inside the user's data directory."""
    folder = Folder(user.home)
    inner = object.__new__(Installation)
    inner.home, inner.settings = folder.home, user.settings
    running = {f"service {name}" for name in NAMES if inner.pid(name)}
    return (
        inner.leftovers() | running | ({f"file {folder.path}"} if folder.path.exists() else set())
    )


def statuses(report):
    return {step["name"]: step["status"] for step in report["steps"]}


def ending_at(step, status):
    at = ALL_STEPS.index(step)
    expected = {name: "ok" if index < at else "skipped" for index, name in enumerate(ALL_STEPS)}
    return expected | {step: status, "clean up": "ok"}


def test_it_passes_beside_a_running_installation_and_changes_nothing_there(user):
    user.up()
    pids, held = list(map(user.pid, NAMES)), user.leftovers()
    report = user.cli("doctor", "--trial").stdout
    rows = [line.split() for line in report.splitlines()]
    assert [" ".join(row[1:-2]) for row in rows if row[:1] == ["ok"]] == list(ALL_STEPS)
    for fact in (
        "caisson",
        "host kernel",
        "guest kernel",
        "cpu",
        "driver",
        "cgroups",
        "file system",
    ):
        assert f"\n{fact}  " in f"\n{report}"
    assert "unknown" not in report and report.endswith("The trial passed.\n")
    assert not leftovers(user)
    assert list(map(user.pid, NAMES)) == pids and user.leftovers() == held
    assert not user.http.get("/v1/secrets").raise_for_status().json().get("secrets")


@pytest.mark.parametrize(("how", "step", "words"), size(usual=BREAKS[1:2], full=BREAKS))
def test_it_fails_at_the_step_that_is_broken(user, how, step, words):
    env = {"PYTHONPATH": str(Path(__file__).with_name("broken")), "CAISSON_TEST_BROKEN": how}
    done = user.cli("doctor", "--trial", "--json", env=env, check=False)
    report = json.loads(done.stdout)
    assert statuses(report) == ending_at(step, "failed"), done.stdout
    assert words in report["steps"][ALL_STEPS.index(step)]["error"] + "".join(
        report["logs"].get("vmm", [])
    )
    assert (done.returncode, report["passed"]) == (1, False)
    assert "hunter2" not in done.stdout + done.stderr
    assert not leftovers(user)


@contextmanager
def running_trial(user):
    argv = user.argv("doctor", "--trial", "--json")
    with subprocess.Popen(argv, env=user.env, stdout=subprocess.PIPE) as trial:
        try:
            yield trial
        finally:
            trial.terminate()


def has_a_vm(user):
    return {left.split()[0] for left in leftovers(user)} >= {"process", "cgroup", "service"}


def test_a_workers_trial_needs_no_cluster_and_leaves_nothing_if_killed(user, tmp_path):
    """Nothing listens at the cluster's ports or on the database's socket."""
    cluster = loopback_cluster(join_token_file=tmp_path / "token", allow_emulation=True)
    database = f"postgresql://caisson@/postgres?host={tmp_path}"
    user.configure({"cluster": cluster, "database_url": database})
    with running_trial(user) as trial:
        wait_for(lambda: trial.poll() is not None or has_a_vm(user), "a VM")
        assert trial.poll() is None, trial.stdout.read()
        trial.kill()
    wait_for(lambda: not leftovers(user), "the removal")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def interrupted_trial(user, number):
    with user.failpoint("scheduler.suspend.begun") as point, running_trial(user) as trial:
        wait_for(lambda: point.reached or trial.poll() is not None, "the suspend")
        second = user.cli("doctor", "--trial", check=False)
        assert second.returncode == 1 and "Another trial is using" in second.stdout
        assert has_a_vm(user)
        trial.send_signal(number)
        assert statuses(json.loads(trial.communicate()[0])) == ending_at("suspend", "interrupted")
        assert trial.returncode == 130
        assert not leftovers(user)


test_an_interrupted_trial_reports_where_it_was = size(usual=None, full=interrupted_trial)


def test_what_a_power_cut_left_is_removed(user):
    folder = Folder(user.home)
    stale = folder.home.state("postgres") / "data/PG_VERSION"
    stale.parent.mkdir(parents=True)
    stale.touch()
    folder.claim()
    try:
        assert not folder.home.path.exists()
    finally:
        folder.remove()
    assert not folder.path.exists()
