"""The blocking SDK against the whole product."""

import hashlib
import io
import os
import signal

import pytest

from caisson import Client, CommandError, Rule, Sandbox, errors


@pytest.fixture(scope="module")
def box(installation):
    with Sandbox.create(env={"GREETING": "hello"}, labels={"suite": "sdk"}) as shared:
        yield shared


def read_until(process, text):
    seen = b""
    for chunk in process.output(timeout=120):
        seen += chunk.data
        if text in seen:
            return seen
    raise AssertionError(f"no {text} in {seen}")


def test_a_command_gives_its_streams_and_exit_code(box):
    result = box.run(r"echo $GREETING $EXTRA; printf '\xff' >&2; exit 3", env={"EXTRA": "you"})
    assert (result.stdout, result.stderr_bytes, result.exit_code) == ("hello you\n", b"\xff", 3)
    assert box.run(["echo", "$GREETING; *"]).stdout == "$GREETING; *\n"
    assert box.run("pwd; whoami", cwd="/etc", user="root").stdout == "/etc\nroot\n"
    with pytest.raises(CommandError, match=r"code 1.*\nbroken") as failure:
        box.run("echo broken >&2; false", check=True)
    assert failure.value.result.exit_code == 1
    with pytest.raises(errors.PathNotFoundError, match="no-such-program"):
        box.run(["no-such-program"])


def test_stdin_is_empty_unless_given(box):
    data = os.urandom(1_500_000)
    assert box.run("cat").stdout == ""
    assert box.run("cat", stdin=io.BytesIO(data)).stdout_bytes == data
    assert box.run("head -c 2", stdin=iter(lambda: b"y\n" * 50_000, None)).stdout == "y\n"


def test_a_timeout_is_a_result(box):
    result = box.run("sleep 600", timeout="0.2s")
    assert result.timed_out and not result.ok


def test_callbacks_see_all_that_a_bounded_result_does_not(box):
    pieces = []
    result = box.run("seq 20000", on_stdout=pieces.append, max_output=12)
    assert "".join(pieces).split() == [str(n) for n in range(1, 20001)]
    assert (result.stdout, result.truncated) == ("19999\n20000\n", True)


def test_a_background_process_is_found_again(box):
    started = box.processes.start("echo first; read line; echo $line; sleep 600", open_stdin=True)
    read_until(started, b"first\n")
    other = Sandbox.connect(box.id)
    assert started.pid in [each.pid for each in other.processes.list() if not each.exit]
    process = other.processes.attach(started.pid)
    process.send("second\n")
    assert read_until(process, b"second\n") == b"first\nsecond\n"
    with pytest.raises(errors.DeadlineExceededError):
        process.wait(timeout=0.2)
    process.terminate()
    assert process.wait().signal == signal.SIGTERM
    assert started.wait().stdout == "second\n"
    with pytest.raises(errors.ProcessNotFoundError):
        box.processes.attach(99999)


def test_a_terminal_has_a_size_and_takes_keys(box):
    terminal = box.processes.start_terminal(columns=100, rows=30)
    terminal.send("stty size\n")
    read_until(terminal, b"30 100")
    terminal.resize(120, 40)
    terminal.send("stty size; exit 5\n")
    result = terminal.wait()
    assert "40 120" in result.stdout and result.exit_code == 5


def test_files(box):
    files, odd = box.files, "notes/a b&c=%2F#é?.txt"
    info = files.write(odd, "héllo", mode=0o600)
    assert (info.path, info.size, info.mode, info.owner) == (f"/home/user/{odd}", 6, 0o600, "user")
    assert files.read_text(odd) == "héllo"
    files.mkdir("notes/deep")
    files.move(odd, "notes/deep/b")
    files.write("notes/empty", b"")
    assert files.read("notes/empty") == b""
    listed = [(entry.name, entry.type) for entry in files.list("notes", depth=2)]
    assert listed == [("deep", "folder"), ("b", "file"), ("empty", "file")]
    files.remove("notes")
    assert not files.exists("notes")
    with pytest.raises(FileNotFoundError):
        files.read("notes/empty")
    with pytest.raises(errors.PermissionDeniedError):
        files.write("/etc/refused", bytes(3_000_000))
    assert files.write("/etc/allowed", "x", user="root").owner == "root"


def test_a_failed_write_leaves_the_old_file(box):
    def source():
        yield bytes(1_000_000)
        raise KeyError("the source broke")

    box.files.write("kept", "old")
    with pytest.raises(KeyError):
        box.files.write("kept", source())
    assert box.files.read("kept") == b"old"


def test_a_watch_sees_changes_from_its_start(box):
    box.files.mkdir("watched")
    with box.files.watch("watched") as events:
        box.run("touch watched/new")
        first = next(events)
    assert (first.path, first.change) == ("new", "created")


def test_a_folder_goes_in_and_out(box, tmp_path):
    data = os.urandom(2_000_000)
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/data").write_bytes(data)
    (tmp_path / "in/link").symlink_to("deep/data")
    box.files.upload(tmp_path / "in", "tree")
    script = (
        "sha256sum < tree/link; ln -s /etc tree/way-out; ln -s tree alias; chmod 4777 tree/link"
    )
    assert hashlib.sha256(data).hexdigest() in box.run(script, check=True).stdout
    box.files.download("alias", tmp_path / "out")
    assert os.readlink(tmp_path / "out/way-out") == "/etc"
    with pytest.raises(PermissionError, match="came from a sandbox"):
        box.files.upload(tmp_path / "out/way-out/hostname", "taken")
    assert (tmp_path / "out/link").read_bytes() == data
    assert (tmp_path / "out/deep/data").stat().st_mode & 0o7122 == 0o100
    with pytest.raises(errors.LimitExceededError):
        box.files.download("tree/link", tmp_path / "file", max_size=1000)
    assert not (tmp_path / "file").exists()
    box.files.download("tree/link", tmp_path / "file")
    assert os.access(tmp_path / "file", os.X_OK)


def test_a_copy_that_leaves_something_out_copies_the_rest_and_fails(installation, box, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/python").symlink_to("/usr/bin/python3")
    os.mkfifo(tmp_path / "in/pipe")
    with pytest.raises(errors.IncompleteCopyError, match="'pipe'"):
        box.files.upload(tmp_path / "in", "partial")
    box.run(r"mkfifo partial/$'pipe\e[2J'", check=True)
    copied = installation.cli("cp", f"{box.id}:partial", tmp_path / "out", check=False)
    assert copied.returncode == 1 and r"pipe\x1b[2J" in copied.stderr
    assert os.readlink(tmp_path / "out/python") == "/usr/bin/python3"
    assert list(box.files.download("partial", tmp_path / "out", check=False).skipped) == [
        "pipe\x1b[2J"
    ]


@pytest.mark.parametrize("service", ["api", "vmm"])
def test_a_command_loses_nothing_when_a_service_is_killed(installation, box, service):
    lines = [f"{number}\n".encode() * 2000 for number in range(20)]
    pending = [service]

    def kill_once(_):
        if pending:
            installation.kill(pending.pop())

    result = box.run(f"echo >> starts-{service}; cat", stdin=lines, on_stdout=kill_once)
    assert (result.stdout_bytes, result.truncated) == (b"".join(lines), False)
    assert box.files.read(f"starts-{service}") == b"\n"
    installation.wait_ready()


def test_policy_and_timers_change_while_it_runs(box):
    box.set_policy(allow=["Example.test", Rule(host="api.test", methods=["GET"])])
    box.set_timers(lifetime="2h", idle_suspend="off")
    info = Sandbox.connect(box.id).info
    assert [rule.host for rule in info.policy.allow] == ["example.test", "api.test"]
    assert (info.timers.lifetime_seconds, info.timers.idle_suspend_seconds) == (7200, 0)
    box.set_policy()
    assert not box.refresh().policy.allow


def test_listing(box):
    assert [each.id for each in Sandbox.list(labels={"suite": "sdk"})] == [box.id]
    assert Sandbox.list(labels={"suite": "sdk"}, states=["paused"]) == []
    assert {"base", "data"} <= {template.name for template in box.client.templates.list()}
    assert [worker.driver for worker in box.client.workers.list()] == [box.info.driver]


def test_state_lasts(box):
    box.files.write("state", "before")
    sleeper = box.processes.start("read line; echo $line", open_stdin=True)
    box.pause()
    assert box.info.state == "paused"
    snapshot = box.snapshot("sdk-before")
    box.files.write("state", "after")
    with box.fork()[0] as copy:
        assert (copy.info.parent_id, copy.files.read("state")) == (box.id, b"after")
    box.rollback(snapshot)
    box.suspend()
    assert box.info.state == "suspended"
    sleeper.send("awake\n")
    assert (sleeper.wait().stdout, box.files.read("state")) == ("awake\n", b"before")
    assert {"created", "paused", "suspended", "resumed"} <= {each.kind for each in box.events()}
    assert snapshot.id in [each.id for each in box.client.snapshots.list(box.id)]
    box.client.snapshots.delete("sdk-before")
    assert snapshot.id not in [each.id for each in box.client.snapshots.list()]


def test_no_key_or_a_wrong_one(installation, monkeypatch):
    with pytest.raises(errors.UnauthenticatedError) as failure:
        Sandbox.create(client=Client(api_key=installation.api_key[:-8] + "0" * 8))
    assert failure.value.trace_id
    monkeypatch.delenv("CAISSON_API_KEY")
    with pytest.raises(errors.UnauthenticatedError, match="CAISSON_API_KEY"):
        Sandbox.create()


def test_a_bad_template_and_an_impossible_size(installation):
    with pytest.raises(
        errors.TemplateNotFoundError, match="base, browser, code-interpreter-v1, data, dev"
    ):
        Sandbox.create("no-such-template")
    with pytest.raises(errors.ImpossibleSizeError, match="largest"):
        Sandbox.create(memory="900T")
    with pytest.raises(errors.SandboxNotFoundError):
        Sandbox.connect("nosuchsandbox")


def test_a_full_worker(box):
    box.resume()
    (worker,) = box.client.workers.list()
    with pytest.raises(errors.NoCapacityError, match="delete a sandbox"):
        Sandbox.create(memory=worker.capacity.memory_mib, reserve_memory=True, wait=0)
