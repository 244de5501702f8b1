import hashlib
import random
import signal

import pytest

from caisson_guest.services.processes.logs import LEAD_BYTES
from caisson_lib.base.errors import Reason
from tests.support.guest import MIB, collect, read_until, refused
from tests.support.installation import wait_for

TERMINAL = {"columns": 100, "rows": 30}
# Prints the pid of a grandchild that has left the process group and the session.
ESCAPING = "(setsid sh -c 'echo $$; exec sleep 1000' &); sleep 1000"


def is_alive(guest, pid):
    return f"/proc/{pid}" in {entry.path for entry in guest.list("/proc")}


def test_streams_exit_code_env_cwd_and_user(guest):
    outcome = guest.run(
        'echo "$NAME $PWD $(id -un) $HOME"; echo oops >&2; exit 7',
        env={"NAME": "zoë"},
        cwd="/tmp",
        user="root",
    )
    assert outcome.stdout.decode() == "zoë /tmp root /root\n"
    assert (outcome.stderr, outcome.exit.code, outcome.exit.signal) == (b"oops\n", 7, 0)


def test_a_command_that_reads_absent_stdin_ends(guest):
    assert guest.sh("cat; echo end") == "end"


def test_input_is_delivered_whole_and_once(guest):
    data = random.Random(0).randbytes(2 * MIB)
    pid = guest.start(["sha256sum"], open_stdin=True)
    for offset in (0, 0, MIB // 2, MIB):
        guest.call("SendInput", pid=pid, data=data[offset : offset + MIB], offset=offset)
    with refused(Reason.INVALID_ARGUMENT, "gap"):
        guest.call("SendInput", pid=pid, data=b"x", offset=3 * MIB)
    guest.call("SendInput", pid=pid, close=True)
    assert collect(guest.attach(pid)).stdout.split()[0].decode() == hashlib.sha256(data).hexdigest()
    with refused(Reason.WRONG_STATE, "closed"):
        guest.call("SendInput", pid=pid, data=b"late")


def test_each_writer_has_its_own_offset(guest):
    pid = guest.start(["cat"], open_stdin=True)
    sent = [("a", 0, b"12"), ("b", 0, b"x"), ("a", 0, b"123"), ("", 0, b"!"), ("b", 1, b"")]
    replies = [guest.call("SendInput", pid=pid, writer=w, offset=at, data=d) for w, at, d in sent]
    assert [reply.offset for reply in replies] == [2, 1, 3, 1, 1]
    guest.call("SendInput", pid=pid, close=True)
    assert collect(guest.attach(pid)).stdout == b"12x3!"


def test_input_that_is_never_read_fails_when_the_process_ends(guest):
    pid = guest.start("sleep 0.5", open_stdin=True)
    with refused(Reason.WRONG_STATE):
        guest.call("SendInput", pid=pid, data=bytes(MIB))


@pytest.mark.parametrize(
    ("command", "reason", "mentioning"),
    [
        ({"script": ["no-such-program"]}, Reason.FILE_NOT_FOUND, "no-such-program"),
        ({"script": ["ls -l"]}, Reason.FILE_NOT_FOUND, "sh -c"),
        ({"script": ["/etc/passwd"]}, Reason.PERMISSION_DENIED, "/etc/passwd"),
        ({"script": "true", "cwd": "/nowhere"}, Reason.FILE_NOT_FOUND, "/nowhere"),
        ({"script": "true", "cwd": "/root"}, Reason.PERMISSION_DENIED, "working folder"),
        ({"script": "true", "user": "nemo"}, Reason.UNKNOWN_USER, "nemo"),
        ({"script": ["echo", "x" * 200_000]}, Reason.INVALID_ARGUMENT, "stdin"),
    ],
)
def test_a_command_that_cannot_start_says_why(guest, command, reason, mentioning):
    with refused(reason, mentioning):
        guest.run(**command)


def test_a_script_saved_with_crlf_is_explained(guest):
    guest.write("dos.sh", b"#!/bin/sh\r\necho hi\r\n", mode=0o755)
    with refused(Reason.FILE_NOT_FOUND, "carriage return"):
        guest.run(["./dos.sh"])


def test_a_timeout_ends_the_whole_tree(guest):
    # A starved guest can use up a timeout before the grandchild exists, which proves nothing.
    for seconds in (1, 4, 16, 64):
        outcome = guest.run(ESCAPING, timeout_ms=seconds * 1000)
        assert (outcome.exit.timed_out, outcome.exit.code, outcome.exit.signal) == (True, 137, 9)
        if outcome.stdout:
            break
    wait_for(lambda: not is_alive(guest, int(outcome.stdout)), "the grandchild to die")


def test_sigterm_reaches_the_group_and_sigkill_the_whole_tree(guest):
    events = guest.events(ESCAPING)
    pid = next(events).started
    escaped = int(read_until(events, b"\n"))
    guest.call("SignalProcess", pid=pid, signal=signal.SIGTERM)
    exited = collect(events).exit
    assert (exited.signal, exited.timed_out) == (signal.SIGTERM, False)
    assert is_alive(guest, escaped)
    guest.kill(pid)
    wait_for(lambda: not is_alive(guest, escaped), "the grandchild to die")


def test_a_repeated_start_runs_the_command_once(guest):
    outcomes = [guest.sh("echo x >> once; cat once", idempotency_key=key) for key in "aab"]
    assert outcomes == ["x", "x", "x\nx"]


def test_reattaching_loses_nothing_that_was_in_flight(guest):
    data = random.Random(1).randbytes(16 * MIB)
    guest.write("noise", data)
    events = guest.events(["cat", "noise"])
    pid = next(events).started
    first = next(events)
    # The stream is left unread until every buffer on the way is full, and then the vmm dies.
    wait_for(lambda: guest.number(f"/proc/{pid}/io", "wchar") > LEAD_BYTES, "buffers to fill")
    guest.sh("sleep 0.5")
    guest.worker.installation.kill("vmm")
    guest.worker.installation.wait_ready("vmm")
    rest = collect(guest.attach(pid, first.offset))
    assert rest.skipped == 0 and first.stdout + rest.stdout == data


def test_listing_and_unknown_processes(guest):
    pid = guest.start(["sleep", "1000", *["0"] * 20_000], cwd="/tmp")
    listed = guest.process(pid)
    assert (listed.argv[:2], listed.cwd, listed.user) == (["sleep", "1000"], "/tmp", "user")
    assert listed.argv[-1].endswith("...") and not listed.HasField("exit")
    with refused(Reason.WRONG_STATE, "no terminal"):
        guest.call("ResizeTerminal", pid=pid, size=TERMINAL)
    with refused(Reason.WRONG_STATE, "no input"):
        guest.call("SendInput", pid=pid, data=b"x")
    with refused(Reason.INVALID_ARGUMENT, "past the end"):
        collect(guest.attach(pid, 1))
    guest.kill(pid)
    assert collect(guest.attach(pid)).exit.signal == signal.SIGKILL
    with refused(Reason.PROCESS_NOT_FOUND):
        guest.kill(1)


def test_a_terminal_has_a_size_and_job_control(guest):
    events = guest.events(["bash", "--norc"], terminal=TERMINAL, env={"PS1": "ready>"})
    pid = next(events).started

    def enter(keys, expected):
        guest.call("SendInput", pid=pid, data=keys)
        return read_until(events, expected)

    assert b"no job control" not in read_until(events, b"ready>")
    enter(b"stty size >&2\n", b"30 100")
    guest.call("ResizeTerminal", pid=pid, size={"columns": 50, "rows": 10})
    enter(b"stty size < /dev/tty\n", b"10 50")
    enter(b"sh -c 'echo $((6*7))up; exec sleep 1000'\n", b"42up")
    enter(b"\x03", b"ready>")
    guest.call("SendInput", pid=pid, data=b"exit\n")
    assert collect(events).exit.code == 128 + signal.SIGINT


def test_a_terminal_gives_all_its_output_and_can_end_its_input(guest):
    pid = guest.start("cat > typed; seq 5000", terminal=TERMINAL)
    guest.call("SendInput", pid=pid, data=b"half a line", close=True)
    assert collect(guest.attach(pid)).stdout.endswith(b"\r\n4999\r\n5000\r\n")
    assert guest.read("typed") == b"half a line"


def test_a_tagged_process_is_listed_and_can_be_joined_from_now(guest):
    events = guest.events("echo old; cat", open_stdin=True, tag="mine", env={"A": "b"})
    pid = next(events).started
    read_until(events, b"old")
    assert (guest.process(pid).tag, guest.process(pid).env["A"]) == ("mine", "b")
    joined = (reply.event for reply in guest.stream("AttachProcess", pid=pid, from_now=True))
    next(joined)
    guest.call("SendInput", pid=pid, data=b"new", close=True)
    assert collect(joined).stdout == b"new"
    assert guest.call("SignalProcess", pid=pid, signal=15).ended
