"""The command line on a terminal of its own."""

import os
import subprocess
import sys
import termios
from contextlib import ExitStack
from threading import Event

PROCESSES = "POST /v1/sandboxes/box1/processes"


def test_a_window_that_is_resized_while_the_command_starts_is_followed(server):
    ours, theirs = os.openpty()
    resized = Event()

    def start(handler):
        termios.tcsetwinsize(ours, (41, 121))
        server.process(lambda: resized.wait(30))(handler)

    def resize(handler):
        resized.set()
        server.reply()(handler)

    server.on(PROCESSES, start)
    server.on(f"{PROCESSES}/7/resize", resize)
    with ExitStack() as stack:
        for end in (ours, theirs):
            stack.callback(os.close, end)
        termios.tcsetwinsize(ours, (31, 101))
        command = [sys.executable, "-m", "caisson", "exec", "-t", "box1", "sh"]
        subprocess.run(command, stdin=theirs, preexec_fn=lambda: os.login_tty(0), check=True)
    (started,), (followed,) = server.saw(PROCESSES), server.saw(f"{PROCESSES}/7/resize")
    assert started.json["command"]["terminal"] == {"rows": 31, "columns": 101}
    assert followed.json["size"] == {"rows": 41, "columns": 121}
