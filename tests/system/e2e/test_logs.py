"""Logs, through the SDK and the command line."""

import asyncio
import subprocess
import sys

import pytest

from caisson import AsyncSandbox, Sandbox, errors
from tests.support.size import only_full


@pytest.fixture(scope="module")
def box(installation):
    with Sandbox.create() as shared:
        yield shared


def command(*arguments):
    return [sys.executable, "-m", "caisson", *map(str, arguments)]


def cli(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=240)


def test_the_output_so_far_is_given_with_what_came_after_the_end(box):
    job = box.processes.start("mkfifo gate; (read _ < gate; echo late >&2) & echo early")
    assert job.wait().stdout == "early\n"
    first = job.logs()
    assert (first.text, first.truncated) == ("early\n", False)
    box.processes.start_terminal("echo typed").wait()
    with subprocess.Popen(
        command("logs", box.id, "--follow"), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as follower:
        try:
            assert follower.stdout.readline().startswith(b"caisson: process %d: " % job.pid)
            assert follower.stdout.readline() == b"early\n"
            box.run("echo > gate")
            assert follower.stdout.readline() == b"late\n"
        finally:
            follower.kill()
    assert [entry.data for entry in job.stream_logs(offset=first.offset, follow=True)] == [
        b"late\n"
    ]
    whole = job.logs()
    assert (whole.text, whole.stdout, whole.stderr) == ("early\nlate\n", "early\n", "late\n")
    shown = cli("logs", box.id, job.pid, "--follow")
    assert (shown.stdout, shown.stderr, shown.returncode) == ("early\n", "late\n", 0)
    with pytest.raises(errors.ProcessNotFoundError):
        box.processes._handle(99999).logs()


def test_a_filter_of_the_output_is_waited_for(box):
    assert box.run("exec > >(tee /tmp/log) 2>&1; echo one").stdout == "one\n"


@only_full
async def test_200_commands_at_once(box):
    same = await AsyncSandbox.connect(box.id)
    results = await asyncio.gather(*(same.run(f"cat; echo {n}", stdin="n") for n in range(200)))
    assert [result.stdout for result in results] == [f"n{n}\n" for n in range(200)]
