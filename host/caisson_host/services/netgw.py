"""What the host's commands use of netgw."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

from caisson_lib.base.guest_network import CLONE_NEWNET
from caisson_netgw.namespaces.cleanup import remove_all as remove_all
from caisson_netgw.namespaces.firewall import load_rules
from caisson_netgw.namespaces.listeners import Listeners
from caisson_netgw.namespaces.tap import configure_link


def network_problem() -> str:
    """Why a sandbox's tap, rules and listeners cannot be made, or nothing. It leaves no trace."""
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
