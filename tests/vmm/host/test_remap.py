import subprocess
import sys

import pytest

from caisson_vmm.host.remap import map_privately

# It waits in a system call, which it must then make as if nothing had happened.
CHILD = """
import ctypes, mmap, sys
memory = mmap.mmap(-1, 8192, mmap.MAP_PRIVATE)
print(ctypes.addressof(ctypes.c_char.from_buffer(memory)), flush=True)
line = input()
seen = bytes(memory[:4])
memory[:4] = b"mine"
memory.madvise(mmap.MADV_DONTNEED)
print(line, seen, memory[:4])
"""


@pytest.fixture
def child(tmp_path):
    (tmp_path / "memory").write_bytes(b"file" * 2048)
    with open(tmp_path / "memory", "rb") as file:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        argv = [sys.executable, "-c", CHILD]
        with subprocess.Popen(argv, pass_fds=[file.fileno()], **pipes) as process:
            yield process, int(process.stdout.readline()), file.fileno()
            process.kill()


def test_the_process_has_the_file_privately_and_goes_on(child):
    process, address, descriptor = child
    map_privately(process.pid, address, 8192, descriptor)
    assert process.communicate("hello\n")[0] == "hello b'file' b'file'\n"


def test_a_failed_mapping_is_an_error_and_the_process_goes_on(child):
    process, address, _ = child
    with pytest.raises(OSError, match="Bad file descriptor"):
        map_privately(process.pid, address, 8192, 999)
    assert process.communicate("hello\n")[0] == f"hello {bytes(4)} {bytes(4)}\n"


def test_a_process_that_has_ended_is_an_error(child):
    process, address, descriptor = child
    process.kill()
    with pytest.raises(OSError, match=r"ptrace|ended"):
        map_privately(process.pid, address, 8192, descriptor)
    assert process.wait() == -9
