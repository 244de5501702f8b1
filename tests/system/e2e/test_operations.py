"""Running an installation: up, down, doctor and restarts."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
from subprocess import PIPE

import pytest

from tests.support.installation import NAMES, Installation, wait_for

pytestmark = pytest.mark.vm


@pytest.fixture(scope="module")
def own():
    """An installation that these tests may stop. Each leaves it running."""
    with Installation({"scheduler": {"pool_size": 0, "patience_seconds": 2}}) as installation:
        yield installation


def create(own):
    """A sandbox with something in memory alone."""
    sandbox_id = own.http.post("/v1/sandboxes").raise_for_status().json()["sandbox"]["id"]
    mark = f"/v1/sandboxes/{sandbox_id}/files/content?path=/dev/shm/mark"
    own.http.put(mark, content=b"alive").raise_for_status()
    return sandbox_id


@pytest.fixture(scope="module")
def box(own):
    return create(own)


def is_alive(own, box):
    command = {"argv": ["grep", "alive", "/dev/shm/mark"]}
    reply = own.http.post(f"/v1/sandboxes/{box}/processes", json={"command": command})
    assert reply.is_success and '"exited"' in reply.text, reply.text
    return '"exited": {"code": 0,' in reply.text


def findings(installation, **options):
    result = installation.cli("doctor", "--json", check=False, **options)
    found = {finding["name"]: finding for finding in json.loads(result.stdout)}
    failed = {name: f["fix"] for name, f in found.items() if f["status"] == "failed"}
    assert result.returncode == bool(failed)
    return failed


def test_the_key_is_in_a_private_file_and_in_no_log(own, box):
    assert (own.home.path / "client.json").stat().st_mode & 0o777 == 0o600
    assert shlex.split(own.cli("env").stdout) == [
        *("export", f"CAISSON_URL={own.url}"),
        *("export", f"CAISSON_API_KEY={own.api_key}"),
        *("export", f"E2B_API_URL={own.url}"),
        *("export", f"E2B_SANDBOX_URL={own.url}"),
        *("export", f"E2B_VOLUME_API_URL={own.url}"),
        *("export", "E2B_DOMAIN=localhost"),
        *("export", f"E2B_API_KEY={own.api_key.replace('caisson', 'e2b')}"),
    ]
    assert not any(own.api_key.rpartition("_")[2] in own.log(name) for name in NAMES)


def test_a_second_up_changes_nothing(own):
    pids = list(map(own.pid, NAMES))
    report = own.up().stderr
    worker = own.http.get("/v1/workers").json()["workers"][0]
    assert "already running" in report
    assert f"Driver: {worker['driver']}" in report
    assert ("not a supported security boundary" in report) == worker["emulated"]
    assert "other settings" in own.cli("up", "--port", 1, check=False).stderr
    assert list(map(own.pid, NAMES)) == pids


def test_whatever_dies_is_restarted_with_the_settings_it_had(own, box):
    pids = set(map(own.pid, NAMES))
    (own.home.path / "caisson.toml").write_text("a slip of the editor")
    for name in NAMES:
        own.kill(name)
    own.wait_ready()
    own.configure({})
    assert not pids & set(map(own.pid, NAMES))
    assert is_alive(own, box)


def test_commands_go_on_without_the_scheduler_and_doctor_misses_it(own, box):
    assert is_alive(own, box)
    assert findings(own) == {}
    with own.killed("scheduler"):
        assert is_alive(own, box)
        assert "scheduler.log" in findings(own)["scheduler"]


def test_up_takes_over_from_a_killed_supervisor(own, box):
    address, held = (own.url, own.api_key), own.leftovers()
    own.kill("supervisor")
    assert is_alive(own, box)
    assert findings(own) == {"supervisor": "Run `caisson up`."}
    own.up()
    assert (own.url, own.api_key) == address
    wait_for(lambda: own.leftovers() == held, "the same VM, and nothing else", 60)
    assert is_alive(own, box)


def test_down_stays_up_if_a_sandbox_cannot_be_suspended(own, box):
    with own.killed("vmm"):
        refusal = own.down(check=False)
    assert refusal.returncode == 1
    assert "The vmm service did not answer" in refusal.stderr
    assert "--force" in refusal.stderr
    own.wait_ready()
    own.cli("rm", own.cli("create").stdout.strip())
    assert is_alive(own, box)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_down_that_is_cut_short_leaves_caisson_usable(own, number):
    box = create(own)
    with (
        own.failpoint("scheduler.suspend.begun") as point,
        subprocess.Popen(own.argv("down"), env=own.env, stderr=PIPE) as down,
    ):
        point.wait()
        down.send_signal(number)
        assert (b"stays up" in down.stderr.read()) == (number == signal.SIGTERM)
    if number == signal.SIGKILL:
        assert findings(own) == {"supervisor": "Run `caisson up`."}
        own.up()
    # The next scheduler finishes the suspend, which would cut off a command that ran meanwhile.
    own.wait_ready("scheduler")
    own.http.post(f"/v1/sandboxes/{box}/resume").raise_for_status()
    assert is_alive(own, box)
    for each in (box, create(own)):
        own.http.delete(f"/v1/sandboxes/{each}").raise_for_status()


def kinds(leftovers):
    """What is left, less the snapshots that `down` itself takes."""
    return {item.split()[0] for item in leftovers if "/store/" not in item}


def test_down_leaves_nothing_even_after_a_crash_and_up_brings_all_back(own, box):
    assert kinds(own.leftovers()) >= {"process", "cgroup", "namespace", "file"}
    address = own.url, own.api_key
    own.kill("supervisor")
    own.kill("scheduler")
    own.down()
    assert not kinds(own.leftovers()), own.leftovers()
    assert "not running" in own.down().stderr

    # In the foreground this time, where a signal does what `down` does.
    with subprocess.Popen(own.argv("up"), env=own.env, stderr=PIPE, text=True) as up:
        try:
            assert any("Ctrl-C" in line for line in up.stderr)
            own.connect()
            assert (own.url, own.api_key) == address
            assert is_alive(own, box)
        finally:
            up.send_signal(signal.SIGTERM)
        assert "stopped" in up.stderr.read()
    assert up.returncode == 0
    assert not kinds(own.leftovers()), own.leftovers()
    own.up()
    assert is_alive(own, box)


def test_a_port_that_is_taken_is_named_and_nothing_starts():
    with Installation(start=False) as stopped, socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        refusal = stopped.cli("up", "--port", port, check=False)
        assert refusal.returncode == 1
        assert f"127.0.0.1:{port}: Address already in use" in refusal.stderr
        assert not stopped.leftovers()


def test_a_service_that_cannot_start_fails_up_with_its_own_words():
    with Installation(start=False) as broken:
        (broken.home.state("postgres") / "data").mkdir(parents=True)
        refusal = broken.cli("up", "--detach", check=False)
        assert refusal.returncode == 1
        assert "postgres did not start" in refusal.stderr
        assert "postgres.log" in refusal.stderr
        assert not any(map(broken.pid, NAMES))
        broken.down()
        assert not broken.leftovers()


def test_a_service_served_alone_waits_for_its_database_and_can_be_stopped_meanwhile(tmp_path):
    absent = {"database_url": f"postgresql://caisson:hunter2@/postgres?host={tmp_path}"}
    with (
        Installation(absent, start=False) as alone,
        subprocess.Popen(alone.argv("serve", "vault"), env=alone.env, stderr=PIPE) as vault,
    ):
        try:
            complaint = vault.stderr.readline()
            assert b"waiting for the database" in complaint and b"hunter2" not in complaint
            vault.terminate()
            assert vault.wait(120) == 0
        finally:
            vault.kill()


def test_doctor_names_each_missing_requirement_and_its_fix(tmp_path):
    for program in ("mount", "unshare"):
        os.symlink(shutil.which(program), tmp_path / program)
    with Installation({"vmm": {"driver": "qemu"}}, start=False) as stopped:
        data = stopped.home.state("postgres") / "data"
        data.mkdir(parents=True)
        (data / "PG_VERSION").write_text("9.1\n")
        bare = {"PATH": str(tmp_path), "CAISSON_VMM_DRIVER": "qemu"}
        failed = findings(stopped, env=bare)
        assert "apt-get install qemu-system-x86" in failed["qemu-system-x86_64"]
        assert "apt-get install postgresql-9.1" in failed["postgres"]
        refusal = stopped.cli("up", env=bare, check=False).stderr
        assert all(fix in refusal for fix in failed.values())
        typo = findings(stopped, env={"CAISSON_API_PROT": "1"})
        assert "CAISSON_API_PORT" in typo["settings"]
