"""Changes this process to a service's user, with no way back."""

import ctypes
import os
import resource
from collections.abc import Iterable
from pathlib import Path

from caisson_lib.base.libc import checked, empty_bounding_set, hide_memory, libc

_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION, _CAP_NET_BIND_SERVICE = 0x20080522, 10
_SYS_KEYCTL, _KEYCTL_JOIN_SESSION_KEYRING = 250, 1
_FIRST_FREE_PORT = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")


def needs_privilege(ports: Iterable[int]) -> bool:
    return any(0 < port < int(_FIRST_FREE_PORT.read_text()) for port in ports)


def become(uid: int, may_bind: bool) -> None:
    """Call it with one thread. With `may_bind`, call `finish` once the ports are bound.

    gRPC binds its own port, and starts threads first. Only the loss of the last root uid takes a
    capability from every thread, so the saved uid stays 0 until then.
    """
    empty_bounding_set()
    checked(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no_new_privs")
    # Root's login may have put keys there. It fails where there are no keyrings to use.
    libc.syscall(_SYS_KEYCTL, _KEYCTL_JOIN_SESSION_KEYRING, None)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, 0 if may_bind else uid)
    kept = may_bind << _CAP_NET_BIND_SERVICE
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION), (ctypes.c_uint32 * 6)(kept, kept)
    checked(libc.capset(header, sets), "capset")
    hide_memory()


def finish() -> None:
    os.setresuid(-1, -1, os.getuid())
    hide_memory()
