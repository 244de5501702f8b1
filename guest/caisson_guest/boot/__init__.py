"""Turns a bare kernel into an ordinary Linux system, then serves the host."""

import asyncio
import gc
import signal
import socket
import sys
from pathlib import Path

from caisson_guest.boot import devices, limits, mounts, network
from caisson_guest.model import sizing
from caisson_guest.services import agent, code, trust
from caisson_guest.services.processes import login
from caisson_guest.system import after_restore, balloon, linux

_FIRST_HOSTNAME = "sandbox"
_SYSCTLS = {
    # Commands are bounded by their cgroups. These shared limits must never be what runs out.
    "kernel/pid_max": 4194304,
    "kernel/threads-max": 1048576,
    "fs/inotify/max_user_instances": 1024,
    "fs/inotify/max_user_watches": 65536,
    # The serial console is slow, and a report of each OOM kill would stall the whole VM.
    "kernel/printk": 3,
    "vm/oom_dump_tasks": 0,
    "net/ipv4/ping_group_range": "0 2147483647",
    "net/ipv4/ip_unprivileged_port_start": 0,
    "net/ipv4/tcp_slow_start_after_idle": 0,
}


def boot() -> None:
    _finish_importing()
    interpreter = code.read_interpreter()
    mounts.enter_root()
    devices.prepare()
    code.install_interpreter(interpreter)
    for name, value in _SYSCTLS.items():
        Path("/proc/sys", name).write_text(str(value))
    link = network.parse_link(Path("/proc/cmdline").read_text())
    network.configure(link)
    socket.sethostname(_FIRST_HOSTNAME)
    after_restore.record_hostname(_FIRST_HOSTNAME)
    login.install()
    trust.install_runc_wrapper()
    limits.apply()
    _prepare_process()
    listener = socket.create_server((str(link.interface.ip), link.port))
    memory = linux.meminfo()
    # Only now, since pages that are being reported do not count as available.
    balloon.start(sizing.reporting_order(memory[b"MemTotal:"]))
    asyncio.run(agent.serve(listener, str(link.gateway), sizing.divide(memory[b"MemAvailable:"])))


def _finish_importing() -> None:
    """Once the root has changed, an import would find the template's files rather than ours."""
    for codec in ("ascii", "idna", "utf-8"):
        "".encode(codec)
    sys.path.clear()
    sys.meta_path.clear()


def _prepare_process() -> None:
    # The kernel drops any signal to init that has no handler, whoever sends it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    linux.keep_freed_memory(4 * sizing.MIB)
    # A collection writes to every object, which would unshare the pages that clones have in common.
    gc.freeze()
    # So that a command that fills the memory cannot have the agent's code evicted.
    linux.lock_mapped_pages()
