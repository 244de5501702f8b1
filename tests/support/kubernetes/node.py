"""A node: a folder that its hostPaths are in, and a mount namespace in which that is shared."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import caisson_vmm.worker.cleanup
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings

_HOLD = 'mount --bind "$0" "$0" && mount --make-shared "$0" && echo && exec cat'


class Node:
    def __init__(self, name):
        self.name = name
        self.folder = Path(tempfile.mkdtemp(prefix="caisson-node-"))
        self._host = self.folder / "host"
        self._host.mkdir()
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "--propagation=private", "sh", "-c", _HOLD, self._host],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        self.enter = ["nsenter", f"--target={self._holder.pid}", "--mount"]

    def host_path(self, path):
        return self._host / path.lstrip("/")

    def destroy(self):
        """Ends its VMs too, which outlive their pod. Kill the pods first."""
        if self._holder.returncode is None:
            for state in self._host.glob("var/lib/*/vmm"):
                caisson_vmm.worker.cleanup.remove_all(Settings(home=Home(state.parent)))
            self._holder.communicate()
            shutil.rmtree(self.folder)
