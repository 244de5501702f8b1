"""A signal that does not interrupt the main thread's call is handled all the same."""

import signal
import socket
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest

from caisson._signal_wakeup import prompt_handlers
from caisson.cli.signals import Interrupted, Signals
from tests.support.installation import wait_for


def signal_another_thread_once_blocked(number):
    """The main thread then misses it, as it does one that comes just before its call."""
    waits_in = Path(f"/proc/self/task/{threading.get_native_id()}/wchan")

    def send():
        wait_for(lambda: "poll" in waits_in.read_text(), "the main thread to block", 30)
        signal.pthread_kill(threading.get_ident(), number)

    threading.Thread(target=send).start()


@pytest.mark.parametrize(("guard", "patience"), [(prompt_handlers, 60), (nullcontext, 2)])
def test_a_handler_runs_during_a_call_that_blocks(guard, patience):
    reader, writer = socket.socketpair()
    reader.settimeout(patience)
    previous = signal.signal(signal.SIGWINCH, lambda *_: writer.send(b"x"))
    try:
        with reader, writer, guard():
            signal_another_thread_once_blocked(signal.SIGWINCH)
            with pytest.raises(TimeoutError) if guard is nullcontext else nullcontext():
                assert reader.recv(1) == b"x"
    finally:
        signal.signal(signal.SIGWINCH, previous)


def test_the_command_line_is_interrupted_while_it_waits_for_output():
    reader, writer = socket.socketpair()
    reader.settimeout(60)
    with reader, writer, pytest.raises(Interrupted) as caught, Signals().handled():
        signal_another_thread_once_blocked(signal.SIGTERM)
        reader.recv(1)
    assert caught.value.__context__ is None, "It came only once the call had timed out."
