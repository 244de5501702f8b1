"""Calls that are under way when another caller pauses or suspends their sandbox."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from caisson import errors
from tests.support.installation import PATIENCE, wait_for
from tests.system.lifecycle.host import emptied_afterwards, kinds, reaches

SLOW_SERVER = """
import socket, time
with socket.create_server(("127.0.0.1", 8000)) as server:
    print("ready", flush=True)
    connection, _ = server.accept()
    connection.recv(1)
    time.sleep(5)
    connection.sendall(b"answer")
    time.sleep(1000)
"""


@pytest.fixture(scope="module")
def host(own_installation):
    with emptied_afterwards(own_installation) as host:
        yield host


@pytest.fixture(scope="module")
def box(host):
    return host.create()


@pytest.fixture
def threads(box):
    with ThreadPoolExecutor(4) as pool:
        yield pool
        # Or a test that failed would wait for its calls for ever.
        box.resume()


def test_writes_finish_though_their_sandbox_is_paused(box, threads):
    for _ in range(5):
        began = threading.Event()

        def slowly(began=began):
            yield b"a"
            began.set()
            time.sleep(0.2)
            yield b"b"

        writes = [threads.submit(box.files.write, f"byte{n}", "x") for n in range(3)]
        writes.append(threads.submit(box.files.write, "slow", slowly()))
        began.wait(PATIENCE)
        box.pause()
        for write in writes:
            write.result(PATIENCE)
    assert box.files.read_text("slow") == "ab"


@pytest.mark.parametrize("move", ["pause", "suspend"])
def test_a_command_finishes_once_with_all_its_output(host, box, threads, move):
    steps = f"echo one; until [ -e /tmp/{move} ]; do sleep 0.2; done; echo two"
    script = f"echo ran >> {move}; {steps}; cat {move}; exit 3"
    began, body = threading.Event(), {"command": {"argv": ["sh", "-c", script]}}

    def by_rest():
        events = []
        path = f"/v1/sandboxes/{box.id}/processes"
        with host.installation.http.stream("POST", path, json=body) as reply:
            for line in reply.iter_lines():
                began.set()
                events += [json.loads(line[5:]).get("event")] if line.startswith("data:") else []
        return [event for event in events if event]

    plain = threads.submit(by_rest)
    process = box.processes.start(steps)
    waiting = threads.submit(process.wait)
    began.wait(PATIENCE)
    getattr(box, move)()
    reaches(box, "running")
    box.files.write(f"/tmp/{move}", "")
    assert waiting.result(PATIENCE).stdout == "one\ntwo\n"
    events = plain.result(PATIENCE)
    assert sum("started" in event for event in events) == 1
    assert (events[-1]["exited"]["code"], int(events[-1]["offset"])) == (3, len("one two ran "))
    assert kinds(box)[-2:] == [{"pause": "paused", "suspend": "suspended"}[move], "resumed"]


def test_a_terminal_does_not_wake_its_sandbox(box, threads):
    terminal = box.processes.start_terminal("echo ready; cat")
    with closing(terminal.output()) as output:
        next(output)
        reading = threads.submit(list, output)
        box.pause()
        time.sleep(1.5)
        assert box.refresh().state == "paused"
        box.suspend()
        with pytest.raises(errors.WrongStateError):
            reading.result(PATIENCE)
    assert box.refresh().state == "suspended"


def test_a_request_to_a_port_is_use_until_it_is_answered(box):
    server = box.processes.start(["python3", "-c", SLOW_SERVER])
    with closing(server.output()) as output:
        next(output)
    with box.ports.forward(8000) as address, socket.create_connection(address) as connection:
        connection.sendall(b"?")
        before = len(kinds(box))
        box.set_timers(idle_pause=1)
        assert connection.recv(100) == b"answer"
        reaches(box, "paused")
        assert kinds(box)[before:] == ["updated", "paused"]
        box.set_timers(idle_pause=0)
        box.resume()
        connection.sendall(b"a reply that wants no answer")
        box.run("true")
        box.pause()
        time.sleep(1.5)
        assert box.refresh().state == "paused"
        connection.sendall(b"more")
        reaches(box, "running")


def test_a_background_job_that_is_killed_for_memory_is_an_event(box):
    """In a cgroup that is no command's, as a container's is."""
    job = "cd /sys/fs/cgroup; mkdir own; echo 20M > own/memory.max; echo $$ > own/cgroup.procs"
    box.run(f"nohup sh -ec '{job}; exec tail /dev/zero' >/dev/null 2>&1 &", user="root")
    wait_for(lambda: "out_of_memory" in kinds(box), "the event")
    (event,) = (event for event in box.events() if event.kind == "out_of_memory")
    assert event.detail.startswith("a process was killed for lack of memory")


def test_variables_that_no_command_could_start_with_are_refused(host):
    def variables(prefix, count):
        return {f"{prefix}{number}": "x" * 60_000 for number in range(count)}

    with pytest.raises(errors.InvalidArgumentError, match="The variables of the sandbox"):
        host.create(env=variables("A", 50))
    full = host.create(env=variables("A", 17))
    assert full.run("echo ${#A9}").stdout == "60000\n"
    with pytest.raises(errors.InvalidArgumentError, match="the snapshot and the call"):
        host.create(full.snapshot(), env=variables("B", 1))
