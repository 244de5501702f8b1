"""Chooses the api's ports, and keeps them for it while it starts or restarts."""

import errno
import socket
from collections.abc import Iterable
from contextlib import ExitStack
from ipaddress import IPv4Address, IPv6Address


def candidates(wanted: int, named: bool, previous: int | None) -> list[int]:
    """A port that the user named is the only choice. Zero stands for any."""
    if named and wanted:
        return [wanted]
    return [port for port in (previous, wanted) if port] + [0]


def reserve(
    host: IPv4Address | IPv6Address, ports: Iterable[int], holder: ExitStack
) -> tuple[int, list[int]]:
    """The first free port, and the descriptors that hold it until the last copy is closed."""
    failure = OSError(errno.EADDRINUSE, "Address already in use")
    for port in ports:
        with ExitStack() as attempt:
            # Bound but not listening: the api can still listen, and the kernel won't lend it out.
            bound = attempt.enter_context(
                socket.socket(socket.AF_INET6 if host.version == 6 else socket.AF_INET)
            )
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            # That alone would not keep off another installation whose api has yet to listen.
            claim = attempt.enter_context(socket.socket(socket.AF_UNIX))
            try:
                bound.bind((str(host), port))
                chosen = bound.getsockname()[1]
                claim.bind(f"\0caisson/{host}/{chosen}")
            except OSError as error:
                failure = error
                continue
            holder.push(attempt.pop_all())
            return chosen, [bound.fileno(), claim.fileno()]
    raise failure
