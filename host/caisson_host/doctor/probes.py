"""Tries what the services will ask of the kernel, in namespaces that end with the attempt.

Each gives the reason for a failure, or nothing.
"""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from caisson_lib.base.guest_network import CLONE_NEWNET
from caisson_netgw.namespaces.firewall import load_rules
from caisson_netgw.namespaces.listeners import Listeners
from caisson_netgw.namespaces.tap import configure_link


def namespace_problem() -> str:
    """AppArmor can let `unshare` work and deny its children the mounts of PostgreSQL and builds."""
    unshare = ["unshare", "--mount", "--net", "--ipc", "--uts", "--pid", "--mount-proc", "--fork"]
    mounts = "mount --no-mtab -t tmpfs tmpfs /run && mount --no-mtab --bind /run /run"
    done = subprocess.run(
        [*unshare, "/bin/sh", "-c", mounts], stdin=subprocess.DEVNULL, capture_output=True
    )
    if not done.returncode:
        return ""
    said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    return said.removesuffix(".") or f"unshare ended with status {done.returncode}"


def network_problem() -> str:
    """Makes a sandbox's tap, rules and listeners."""
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_make_network).result()
    except OSError as error:
        return str(error)
    return ""


def _make_network() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"unshare: {os.strerror(ctypes.get_errno())}")
    configure_link()
    load_rules()
    Listeners.open().close()
