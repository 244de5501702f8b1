"""deploy/progress.sh, on a terminal and off one."""

import os
import pty
import signal
import subprocess
import termios
from contextlib import contextmanager, suppress
from pathlib import Path

import pyte

LIBRARY = Path(__file__).parents[3] / "deploy/progress.sh"
COLUMNS = 50


def bash(script):
    return ["bash", "-euo", "pipefail", "-c", f"source {LIBRARY}\n{script}"]


@contextmanager
def on_terminal(script, folder):
    """Gives the process, and a function that reads the screen once it has a text, or at the end."""
    near, far = pty.openpty()
    termios.tcsetwinsize(far, (24, COLUMNS))
    screen = pyte.Screen(COLUMNS, 24)
    stream = pyte.ByteStream(screen)

    def shown(until="\0"):
        with suppress(OSError):
            while until not in "".join(screen.display):
                stream.feed(os.read(near, 4096))
        return [line.rstrip() for line in screen.display if line.strip()]

    env = os.environ | {"TERM": "xterm", "TMPDIR": str(folder)}
    argv = ["env", "--default-signal=INT", *bash(script)]
    with subprocess.Popen(
        argv, cwd=folder, env=env, stdout=far, stderr=far, start_new_session=True
    ) as process:
        os.close(far)
        try:
            yield process, shown
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            os.close(near)


def test_many_lines_become_one_that_fits_and_is_then_erased(tmp_path):
    script = r"""
        work() { seq 299; printf 'last\r\a %0200d\n' 0; until rm go 2>&-; do sleep 0.1; done; }
        step Working 80 300 work
        echo done
    """
    with on_terminal(script, tmp_path) as (process, shown):
        (bar,) = shown("last")
        assert bar.startswith("[########            ] 40% ") and len(bar) == COLUMNS - 1
        (tmp_path / "go").touch()
        assert shown() == ["done"] and process.wait() == 0
    assert not list(tmp_path.iterdir())


def test_ctrl_c_leaves_no_bar_process_or_file(tmp_path):
    script = "step Working 80 1 sh -c 'echo begun; exec sleep 600'; echo next"
    with on_terminal(script, tmp_path) as (process, shown):
        # The bar comes before the command, which would miss a signal sent in between.
        shown("begun")
        os.killpg(process.pid, signal.SIGINT)
        # The terminal reads as ended only once no process has it open.
        assert shown() == [] and process.wait() == -signal.SIGINT
    assert not list(tmp_path.iterdir())


def test_off_a_terminal_a_step_is_a_line_and_a_failure_shows_its_cause(tmp_path):
    script = """
        step One 10 1 seq 500
        step Two 20 1 sh -c 'seq 500; echo the cause >&2; exit 7'
        step Three 30 1 true
    """
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(bash(script), env=env, capture_output=True, text=True)
    (log,) = tmp_path.iterdir()
    lines = done.stderr.splitlines()
    assert done.returncode == 7 and lines[:2] == ["One", "Two"] and len(lines) == 24
    assert lines[-3:] == ["the cause", "Two failed.", f"All of its output is in {log}."]
    assert len(log.read_text().splitlines()) == 501
