"""The trial's folder in the user's data directory, and the removal of all that ran in it.

A process of its own does the removal, once its input ends. So it happens however the trial ends,
by kill -9 too, and no further Ctrl-C cuts it short. After a power cut the next trial does it.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path

import click

from caisson_host.installation import processes
from caisson_host.lifecycle.stop import stop
from caisson_lib.base.home import Home

NAME = "doctor-trial"


def inherited_variables() -> dict[str, str]:
    """The `CAISSON_` variables that are no settings, and that the trial's processes need too."""
    prefixes = ("CAISSON_RUNTIME_DIR", "CAISSON_TEST_")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


class Folder:
    def __init__(self, user: Home) -> None:
        self.path = user.path / NAME
        self.home = Home(self.path / "home")
        self._remover: subprocess.Popen[str] | None = None

    @property
    def is_claimed(self) -> bool:
        return self._remover is not None

    def claim(self) -> None:
        made = [] if self.path.parent.exists() else [self.path.parent]
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise click.ClickException(
                    f"Another trial is using {self.path}. Wait until it has ended."
                ) from None
            if any(self.path.iterdir()):
                _finish(self._spawn_remover(lock, self.home.path))
            self._remover = self._spawn_remover(lock, self.path, *made)
        finally:
            os.close(lock)

    def remove(self) -> None:
        if self._remover:
            _finish(self._remover)

    def _spawn_remover(self, lock: int, target: Path, *if_empty: Path) -> "subprocess.Popen[str]":
        others = {k: v for k, v in os.environ.items() if not k.startswith("CAISSON_")}
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, target, *if_empty],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            cwd="/",
            env=others | inherited_variables() | {"CAISSON_HOME": str(self.home.path)},
            pass_fds=[lock],
            start_new_session=True,
            preexec_fn=_ignore_signals,
        )


def _ignore_signals() -> None:
    """systemd signals every process of a unit or a session that it stops."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def _finish(remover: "subprocess.Popen[str]") -> None:
    _, errors = remover.communicate()
    if remover.returncode:
        cause = errors.strip().rpartition("\n")[2] or f"status {remover.returncode}"
        raise click.ClickException(f"The trial's installation was not removed: {cause}")


def _remove(home: Home, target: Path, *if_empty: Path) -> None:
    # With the scheduler gone, no time goes on suspending sandboxes.
    processes.stop(home, processes.SUPERVISOR)
    processes.stop_services(home)
    # Nobody may be left to read it.
    with redirect_stderr(StringIO()):
        stop(home, force=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(target)
    for folder in if_empty:
        with suppress(OSError):
            folder.rmdir()


if __name__ == "__main__":
    sys.stdin.read()
    _remove(Home.from_environment(), *map(Path, sys.argv[1:]))
