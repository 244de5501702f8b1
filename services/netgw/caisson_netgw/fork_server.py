"""Forks a proxy whenever the broker asks, on the socket that is its stdin.

It has done a proxy's imports, so that one starts in milliseconds and shares most of its memory. It
is root, but knows no secret of a sandbox's, and hears from nobody but the broker.
"""

import gc
import logging
import os
import signal
import socket
from contextlib import suppress
from typing import NoReturn

from OpenSSL import SSL

from caisson_lib.base.confinement import confine
from caisson_lib.observability.logs import configure_logs
from caisson_netgw.link.frame_socket import close_all
from caisson_netgw.link.startup import ProxySettings
from caisson_netgw.proxy import process
from caisson_netgw.upstream.dialer import upstream_roots
from caisson_netgw.upstream.resolver import fixed_addresses

log = logging.getLogger("caisson_netgw.fork_server")


def main() -> None:
    # The broker ends proxies itself, once it has their last records.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    broker = socket.socket(fileno=0)
    with open(socket.recv_fds(broker, 1, 1)[1][0], "rb") as file:
        settings = ProxySettings.decode(file.read())
    configure_logs("netgw", settings.log_level)
    roots = upstream_roots(settings.netgw)
    fixed_addresses(settings.netgw)
    process.import_late_modules()
    gc.collect()
    gc.freeze()  # A collection in a proxy would otherwise write to every shared page.
    _check_confinement(settings)
    signal.signal(signal.SIGCHLD, _reap)
    broker.send(b"ready")
    while descriptors := socket.recv_fds(broker, 1, 2)[1]:
        # Until the child is reaped, its pid can be no other's.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        try:
            if not (pid := os.fork()):
                _become_proxy(descriptors, settings, roots)
            descriptors.append(os.pidfd_open(pid))
        except OSError as error:
            log.error("cannot fork", extra={"error": str(error)})
            broker.send(b"!")
        else:
            socket.send_fds(broker, [b"%d" % pid], descriptors[-1:])
        close_all(descriptors)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])


def _check_confinement(settings: ProxySettings) -> None:
    """Or netgw would seem ready, and leave every guest's traffic waiting."""
    if not (pid := os.fork()):
        try:
            confine(settings.scratch, process.SYSCALLS)
            os._exit(0)
        except OSError as error:
            log.error("cannot confine a proxy", extra={"error": str(error)})
        finally:
            os._exit(1)
    if os.waitpid(pid, 0)[1]:
        raise SystemExit(
            "A proxy cannot be confined. Run netgw as the host's root, with all its capabilities, "
            "on a kernel with seccomp."
        )


def _reap(*_: object) -> None:
    with suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):
            if ended.si_code != os.CLD_EXITED and ended.si_status != signal.SIGKILL:
                details = {"proxy": ended.si_pid, "signal": ended.si_status}
                log.error("a proxy crashed", extra=details)


def _become_proxy(descriptors: list[int], settings: ProxySettings, roots: SSL.Context) -> NoReturn:
    link, lines = descriptors
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for output in (1, 2):
            os.dup2(lines, output)
        os.dup2(link, 3)
        os.closerange(4, os.sysconf("SC_OPEN_MAX"))
        process.run_proxy(socket.socket(fileno=3), settings, roots)
    except BaseException:
        log.exception("a proxy failed")
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
