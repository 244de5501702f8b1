"""The command line against the whole product."""

import fcntl
import json
import os
import select
import signal
import struct
import subprocess
import termios
from contextlib import contextmanager
from subprocess import DEVNULL, PIPE

import pytest

from caisson import Sandbox
from tests.support.size import size


@pytest.fixture(scope="module")
def cli(installation):
    return installation.cli


@pytest.fixture(scope="module")
def box(cli):
    printed = cli("create", "--env", "GREETING=hello", "--label", "suite=cli").stdout
    assert printed.endswith("\n") and printed[:-1].isalnum()
    yield printed.strip()
    cli("rm", printed.strip())


@contextmanager
def started(installation, *arguments, **options):
    options = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, **options}
    with subprocess.Popen(installation.argv(*arguments), env=installation.env, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def states(label):
    found = Sandbox.list(labels={"run": label}, states=["running", "deleted"])
    return [each.info.state for each in found]


def test_run_passes_everything_through_and_deletes_its_sandbox(cli):
    data = bytes(range(256)) * 4000
    script = "cat; echo oops >&2; exit 7"
    result = cli("run", "-l", "run=plain", "--", "sh", "-c", script, input=data, check=False)
    assert (result.stdout, result.returncode) == (data, 7)
    assert result.stderr.endswith(b"oops\n")
    assert states("plain") == ["deleted"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_reaches_the_command(installation, number):
    script = f"trap 'echo caught; exit 9' {int(number)}; echo ready; while :; do sleep 1; done"
    arguments = ("run", "-l", f"run={number.name}", "bash", "-c", script)
    # A test run in the background of a script inherits an ignored SIGINT.
    with started(
        installation, *arguments, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as child:
        assert child.stdout.readline() == b"ready\n"
        (running,) = Sandbox.list(labels={"run": number.name})
        assert running.info.lease_seconds
        child.send_signal(number)
        assert (child.stdout.read(), child.wait()) == (b"caught\n", 9)
    assert states(number.name) == ["deleted"]


def test_a_closed_pipe_ends_quietly(installation, box):
    with started(installation, "run", "-l", "run=pipe", "yes") as child:
        assert child.stdout.readline() == b"y\n"
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)
    assert states("pipe") == ["deleted"]


def test_a_secrets_name_becomes_its_placeholder(cli):
    cli("secret", "set", "CLI_TOKEN", "--host", "git.test", input="the-real-value")
    script = 'test "$0" = "x:$(printenv CLI_TOKEN)@h" && echo "$0" "$1"'
    command = ("sh", "-c", script, "x:$CLI_TOKEN@h", "$HOME")
    printed = cli("run", "--allow", "git.test", "--secret", "CLI_TOKEN", "--", *command).stdout
    assert printed.startswith("x:caisson_placeholder_") and printed.endswith("@h $HOME\n")


def test_exec(cli, box):
    options = ("-e", "WHO=you", "-u", "root", "-w", "/etc")
    result = cli("exec", box, *options, "--", "sh", "-c", "cat; echo $GREETING $WHO $USER $PWD")
    assert (result.stdout, result.stderr) == ("hello you root /etc\n", "")
    assert cli("exec", box, "--timeout", "0.2s", "sleep", "600", check=False).returncode == 124
    assert cli("exec", box, "no-such-program", check=False).returncode == 127


def test_a_detached_command_is_listed_and_followed(installation, cli, box):
    script = "mkfifo gate; echo first; read _ < gate; echo last; exit 4"
    pid = cli("exec", "--detach", box, "sh", "-c", script).stdout.strip()
    with started(installation, "attach", box, pid) as follower:
        assert follower.stdout.readline() == b"first\n"
        follower.terminate()
        assert follower.wait() == 128 + signal.SIGTERM
    assert cli("ps", box).stdout.split()[4:8] == [pid, "running", "user", "sh"]
    Sandbox.connect(box).run("echo > gate")
    result = cli("attach", box, pid, check=False)
    assert (result.stdout, result.returncode) == ("first\nlast\n", 4)
    ended = json.loads(cli("ps", box, "--all", "--json").stdout)
    assert [each["exit"]["code"] for each in ended if each["pid"] == int(pid)] == [4]


def test_exec_ends_though_its_stdin_stays_open(installation, box):
    with started(installation, "exec", box, "true", stdin=PIPE) as child:
        assert (child.wait(), child.stderr.read()) == (0, b"")


def test_shell_on_a_terminal(installation, box):
    ours, theirs = os.openpty()
    settings = termios.tcgetattr(theirs)

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("HH4x", rows, columns))

    def converse(keys, expected):
        os.write(ours, keys)
        seen = b""
        while expected not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)

    resize(31, 101)
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with started(
        installation, "shell", box, preexec_fn=lambda: os.login_tty(0), **streams
    ) as child:
        converse(b"", b"$ ")
        converse(b"stty size\r", b"31 101")
        # Not at the prompt: readline reads the size and writes it back, and can undo a resize.
        resized = b"until [ $(stty size | cut -c1) = 4 ]; do sleep 0.2; done"
        converse(b"echo $((6*7))go; " + resized + b"; stty size\r", b"42go")
        resize(41, 121)
        converse(b"", b"41 121")
        converse(b"sh -c 'echo $((6*7))zz; exec sleep 600'\r", b"42zz")
        converse(b"\x03", b"$ ")
        converse(b"exit $?\r", b"logout")
        assert child.wait() == 130
    assert termios.tcgetattr(theirs) == settings
    os.close(ours)
    os.close(theirs)


def test_shell_reads_a_script(cli, box):
    assert cli("shell", box, input="echo $GREETING\n").stdout == "hello\n"


def test_cp(cli, box, tmp_path):
    (tmp_path / "project/src").mkdir(parents=True)
    (tmp_path / "project/src/main.py").write_text("code")
    cli("cp", tmp_path / "project", f"{box}:")
    cli("cp", "-", f"{box}:project/piped", input="piped")
    Sandbox.connect(box).run("ln -s /etc project/out", check=True)
    (tmp_path / "back").mkdir()
    result = cli("cp", f"{box}:/home/user/project", tmp_path / "back")
    assert not result.stderr and not result.stdout
    assert os.readlink(tmp_path / "back/project/out") == "/etc"
    assert (tmp_path / "back/project/src/main.py").read_text() == "code"
    cli("cp", f"{box}:project/piped", tmp_path / "renamed")
    assert (tmp_path / "renamed").read_text() == "piped"
    assert cli("cp", f"{box}:project/src/main.py", "-").stdout == "code"
    missing = cli("cp", f"{box}:missing", tmp_path / "renamed", check=False)
    assert missing.returncode == 1 and "[file_not_found]" in missing.stderr


def test_listing_and_updating(cli, box, tmp_path):
    (tmp_path / "policy.toml").write_text('allow = ["a.test"]')
    rules = ("--policy", tmp_path / "policy.toml", "--allow", "b.test,c.test")
    cli("update", box, *rules, "--idle-pause", "90m")
    info = json.loads(cli("inspect", box, "--json").stdout)
    assert [rule["host"] for rule in info["policy"]["allow"]] == ["a.test", "b.test", "c.test"]
    assert "1h30m" in cli("inspect", box).stdout
    assert json.loads(cli("ls", "--json", "--label", "suite=cli").stdout) == [info]
    assert [box, "running", "base"] in [line.split()[:3] for line in cli("ls").stdout.splitlines()]
    assert "data" in cli("template", "ls").stdout
    assert cli("template", "prepare", "base").stdout == ""
    assert info["driver"] in cli("worker", "ls").stdout


def test_lifecycle(installation, cli, box):
    handle = Sandbox.connect(box)
    handle.files.write("state", "before")
    with started(installation, "events", box, "--follow", "--json") as follower:
        assert cli("pause", box).stdout == ""
        assert "paused" in (json.loads(line)["kind"] for line in follower.stdout)
    cli("resume", box)
    (snapshot,) = cli("snapshot", box, "--name", "cli-before").stdout.splitlines()
    handle.files.write("state", "after")
    copies = cli("fork", box, "-n", "2").stdout.splitlines()
    assert [Sandbox.connect(copy).files.read("state") for copy in copies] == [b"after"] * 2
    cli("rm", *copies)
    cli("rollback", box, snapshot)
    sleeper = handle.processes.start(["sleep", "602"])
    cli("suspend", box)
    assert handle.refresh().state == "suspended"
    cli("resume", "--cold", box)
    assert handle.files.read("state") == b"before"
    assert sleeper.pid not in [each.pid for each in handle.processes.list()]
    assert "suspended" in cli("events", box).stdout
    assert "cli-before" in cli("snapshot", "ls").stdout
    cli("snapshot", "rm", "cli-before")
    assert snapshot not in cli("snapshot", "ls", "--json").stdout


def test_a_volume_outlives_its_sandbox(cli):
    assert cli("volume", "create", "cli-notes", "--size", "64M").stdout == "cli-notes\n"
    cli("run", "--volume", "cli-notes:/notes", "--", "sh", "-c", "echo kept > /notes/a")
    assert cli("run", "--volume", "cli-notes:/mnt:ro", "cat", "/mnt/a").stdout == "kept\n"
    assert ["cli-notes", "64M"] in [
        row.split()[:2] for row in cli("volume", "ls").stdout.split("\n")
    ]
    cli("volume", "rm", "cli-notes")
    assert "cli-notes" not in cli("volume", "ls", "--json").stdout


def test_errors_are_one_typed_line(installation, cli):
    for arguments, env, code, reason in [
        (["ls"], {"CAISSON_URL": installation.url}, 1, "unauthenticated"),
        (["create", "--template", "nope"], {}, 1, "template_not_found"),
        (["run", "--cpus", "4096", "true"], {}, 125, "impossible_size"),
    ]:
        result = cli(*arguments, env=env, check=False)
        assert (result.returncode, result.stdout) == (code, "")
        assert result.stderr.endswith(f"[{reason}]\n") and result.stderr.count("\n") == 1


def test_bench_measures_beside_a_baseline(cli):
    suites, count = size(usual=(["create"], 3), full=(["create", "commands", "files", "idle"], 10))
    figures = json.loads(cli("bench", *suites, "--samples", "1", "--json").stdout)
    assert len(figures) == count
    assert figures[0]["baseline_name"].startswith("bare ")
    for figure in figures:
        assert figure["ratio"] == figure["value"] / figure["baseline"] > 0
