"""When a command ends, what its log holds, and a crowd of commands."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from caisson_guest.services.processes.table import MAX_RUNNING
from caisson_lib.base.errors import Reason
from tests.support.guest import MIB, Guest, collect, read_until, refused
from tests.support.installation import wait_for
from tests.support.size import only_full, size


def bash(script):
    return ["bash", "-c", script]


def log_of(guest, pid, **fields):
    return (reply.event for reply in guest.stream("ReadLog", pid=pid, **fields))


def await_exit(guest, pid):
    wait_for(lambda: guest.process(pid).HasField("exit"), "the command to end")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("exec > >(tee /tmp/log) 2>&1; echo one", b"one\n"),
        ("exec > >(sort -n | tail -1); seq 30000", b"30000\n"),
        ("exec > >(python3 -c 'print(input()[::-1])'); echo one", b"eno\n"),
        ("exec > >(while read l; do sleep 0.2; echo $l; done); echo one", b"one\n"),
        ("exec > >(tee /tmp/log); sleep 1000 & echo one", b"one\n"),
    ],
)
def test_a_filters_output_belongs_to_the_command(guest, script, expected):
    outcome = guest.run(bash(f"{script}; exit 3"))
    assert (outcome.stdout, outcome.exit.code) == (expected, 3)
    assert not outcome.exit.output_unfinished


@pytest.mark.parametrize(
    "job", ["sleep 1000", "while :; do :; done", "yes >&2", "sleep 1000 | cat"]
)
def test_a_background_job_does_not_keep_the_command_from_ending(guest, job):
    events = guest.events(bash(f"{job} & echo hi $! "))
    pid = next(events).started
    outcome = collect(events)
    assert outcome.stdout.startswith(b"hi") and not outcome.exit.output_unfinished
    assert guest.read(f"/proc/{int(outcome.stdout[3:])}/cmdline")
    guest.kill(pid)


def test_a_filter_that_is_left_unfinished_is_reported(guest):
    events = guest.events(bash("exec > >(read l; sleep 1000; echo $l); echo one"))
    pid = next(events).started
    assert collect(events).exit.output_unfinished
    guest.kill(pid)


def test_the_log_has_what_a_background_job_prints_later(guest):
    events = guest.events("mkfifo gate; (read _ < gate; seq 50000; echo late >&2) & echo early")
    pid = next(events).started
    assert collect(events).stdout == collect(log_of(guest, pid)).stdout == b"early\n"
    following = log_of(guest, pid, offset=1, follow=True)
    assert read_until(following, b"\n") == b"arly\n"
    guest.sh("echo > gate")
    later = collect(following)
    assert later.stdout.split() == [b"%d" % number for number in range(1, 50001)]
    assert later.stderr == b"late\n"
    assert collect(guest.attach(pid)).stdout == b"early\n"
    with refused(Reason.INVALID_ARGUMENT, "past the end"):
        collect(log_of(guest, pid, offset=MIB))


def test_unread_output_is_kept_up_to_the_bound_and_holds_nothing_up(guest):
    pid = guest.start("echo first; read _; head -c 20M /dev/zero; echo last", open_stdin=True)
    stalled = log_of(guest, pid, follow=True)
    read_until(stalled, b"first")
    guest.call("SendInput", pid=pid, close=True)
    await_exit(guest, pid)
    log = collect(log_of(guest, pid))
    assert log.stdout.startswith(b"first\n\0") and log.stdout.endswith(b"\0last\n")
    assert 13 * MIB < len(log.stdout) <= 16 * MIB
    assert log.skipped + len(log.stdout) == guest.process(pid).output_bytes == 20 * MIB + 11


def test_an_attached_reader_gets_every_byte_however_slow(guest, monkeypatch):
    monkeypatch.setattr("tests.support.guest.PATIENCE", size(usual=300, full=1800))
    total = size(usual=20, full=1024) * MIB
    events = guest.events(["head", "-c", str(total), "/dev/zero"])
    pid = next(events).started
    time.sleep(1)
    assert not guest.process(pid).HasField("exit")
    assert sum(len(event.stdout) for event in events) == total


def test_a_reader_that_may_stall_holds_nothing_up(guest):
    command = {"argv": ["head", "-c", "12M", "/dev/zero"]}
    replies = guest.stream("StartProcess", command=command, stall_ms=100)
    await_exit(guest, next(replies).event.started)
    assert len(collect(reply.event for reply in replies).stdout) == 12 * MIB


def test_following_every_log_does_not_keep_the_sandbox_awake(fresh):
    pid = fresh.start("echo tick; sleep 1000")
    replies = fresh.stream("ReadLog", follow=True)
    first = next(replies)
    assert (first.pid, first.event.stdout) == (pid, b"tick\n") and "echo tick" in first.title
    wait_for(lambda: fresh.worker.status(fresh.ref).idle_seconds > 1, "idleness")
    later = fresh.start("echo later")
    assert next(reply for reply in replies if reply.pid == later).event.stdout == b"later\n"


def test_only_root_can_reach_a_logs_files(guest):
    guest.run("head -c 3M /dev/zero")
    find = "find /proc/1/fd -lname '/#*' 2>/dev/null | wc -l"
    assert int(guest.sh(find)) == 0 < int(guest.sh(find, user="root"))


@only_full
def test_a_log_goes_with_a_snapshot(fresh):
    events = fresh.events("seq 600000")
    pid = next(events).started
    written = collect(events).stdout
    with fresh.worker.machine(snapshot_id=fresh.worker.snapshot(fresh.ref)) as ref:
        copy = Guest(fresh.worker, ref)
        copy.sh("sync; echo 3 > /proc/sys/vm/drop_caches", user="root")
        assert collect(log_of(copy, pid)).stdout == written


def crowd(guest, count, script):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda n: guest.sh(script.format(n)), range(count)))


def test_the_agent_answers_in_the_midst_of_a_burst_of_starts(fresh):
    count = 40
    with ThreadPoolExecutor(1) as pool:
        # Once the agent wakes, every start has arrived.
        stop = "cd /sys/fs/cgroup/agent; echo 1 > cgroup.freeze; sleep 1; echo 0 > cgroup.freeze"
        fresh.start(f"sleep 0.1; {stop}", user="root")
        time.sleep(0.3)
        results = pool.submit(crowd, fresh, count, "echo {}")
        seen = set()
        while not results.done():
            seen.add(len(fresh.call("ListProcesses").processes))
    assert results.result() == [str(n) for n in range(count)]
    assert len(seen) > 5


@only_full
def test_a_start_waits_for_room_among_the_running_commands(fresh):
    pids = [fresh.start(["sleep", "1000"]) for _ in range(MAX_RUNNING)]
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(crowd, fresh, 10, "echo {}")
        time.sleep(1)
        assert not results.done()
        fresh.kill(pids[0])
        assert results.result() == [str(n) for n in range(10)]
