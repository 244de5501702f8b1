"""What a VMM's process starts with."""

import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from caisson_vmm.host.cgroup_probe import try_cgroups
from caisson_vmm.host.spawn import FIRST_PASSED, spawn

pytestmark = pytest.mark.root


@pytest.mark.parametrize("passed", [(), (0,), (4, 1), (0, 1, 2, 3, 4)])
def test_it_has_only_what_it_was_given(tmp_path, passed):
    with ExitStack() as stack:
        files = [stack.enter_context(open(tmp_path / str(each), "w")) for each in range(5)]
        for file in files[::2]:
            os.set_inheritable(file.fileno(), True)
        reading, writing = os.pipe()
        stack.callback(os.close, reading)
        stack.callback(os.close, writing)
        expected = {number: files[each].name for number, each in enumerate(passed, FIRST_PASSED)}
        argv = ["/bin/sh", "-c", "echo; kill -STOP $$"]
        pid = spawn(argv, tmp_path, writing, [files[each].fileno() for each in passed], [])
        stack.callback(os.waitpid, pid, 0)
        stack.callback(os.kill, pid, signal.SIGKILL)
        assert os.read(reading, 100) == b"\n"

        process, pipe = Path(f"/proc/{pid}"), os.readlink(f"/proc/self/fd/{writing}")
        held = {int(link.name): os.readlink(link) for link in (process / "fd").iterdir()}
        assert held == {0: "/dev/null", 1: pipe, 2: pipe, **expected}
        assert (process / "cwd").samefile(tmp_path)
        assert b"PATH=" not in (process / "environ").read_bytes()
        assert os.getsid(pid) == pid
        assert (process / "oom_score_adj").read_text() == "500\n"
        ignored = int((process / "status").read_text().partition("SigIgn:")[2].split()[0], 16)
        assert not ignored & 1 << signal.SIGPIPE - 1


def test_the_probe_passes_here():
    assert all(parent.is_relative_to("/sys/fs/cgroup") for parent in try_cgroups())
