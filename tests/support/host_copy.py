"""The host's files as an image to change: an overlay, in a mount namespace of this thread's own."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from ctypes import CDLL
from pathlib import Path

from tests.support.needs import uses

_CLONE_NEWNS = 0x20000


class HostCopy:
    def __init__(self, scratch):
        self._scratch = scratch
        self.root = scratch / "root"
        self.upper = self.lay("/", "/")
        for name in ("proc", "sys", "dev"):
            _mount("--rbind", f"/{name}", self.root / name)

    def __truediv__(self, path):
        return self.root / str(path).lstrip("/")

    def lay(self, folder, at):
        """Puts a copy of a folder of the host's there. Gives the folder that holds its changes."""
        upper, work = (Path(tempfile.mkdtemp(dir=self._scratch)) for _ in range(2))
        upper.chmod(0o755)
        (self / at).mkdir(parents=True, exist_ok=True)
        options = f"lowerdir={folder},upperdir={upper},workdir={work}"
        _mount("-t", "overlay", "-o", options, "overlay", self / at)
        return upper

    def run(self, script, env=None, check=True):
        env = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", **(env or {})}
        argv = ["chroot", self.root, "sh", "-ec", script]
        done = subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done


@contextmanager
def host_copy():
    uses("root")
    libc, cwd = CDLL(None), os.getcwd()
    scratch = Path(tempfile.mkdtemp(prefix="caisson-copy-"))
    with open("/proc/thread-self/ns/mnt") as outer:
        assert libc.unshare(_CLONE_NEWNS) == 0
        try:
            _mount("--make-rprivate", "/")
            _mount("-t", "tmpfs", "tmpfs", scratch)
            yield HostCopy(scratch)
        finally:
            # Threads that were started meanwhile share this one's folders, which setns refuses.
            assert libc.unshare(_CLONE_NEWNS) == libc.setns(outer.fileno(), _CLONE_NEWNS) == 0
            os.chdir(cwd)
            scratch.rmdir()


def _mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)
