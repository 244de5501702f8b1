"""The life of a proxy process, from its fork."""

import fcntl
import importlib
import pkgutil
import socket
import termios

import uvloop
from OpenSSL import SSL
from pyseccomp import EQ, MASKED_EQ, Arg

from caisson_lib.base.confinement import INTERPRETER, Syscall, confine
from caisson_lib.base.tasks import Tasks
from caisson_netgw.link.calls import Link, handler
from caisson_netgw.link.startup import ProxySettings
from caisson_netgw.proxy.servicer import ProxyServicer
from caisson_netgw.sandbox.state import SandboxDeps
from caisson_netgw.upstream.dialer import Dialer
from caisson_netgw.vault_client import VaultClient
from caisson_netgw.vault_client.certificates import Certificates
from caisson_proto.netgw.v1 import proxy_pb2
from caisson_proto.netgw.v1.broker_pb2_grpc import BrokerServiceStub
from caisson_proto.vault.v1.gateway_pb2_grpc import GatewayServiceStub

# With none that opens a file or a network socket, connects, listens, signals or starts anything.
SYSCALLS: tuple[Syscall, ...] = (
    *INTERPRETER,
    *("epoll_create1", "epoll_ctl", "epoll_pwait", "epoll_wait", "eventfd2", "pipe2"),
    # The loop wakes itself through one. Only a datagram socket could be aimed at another.
    ("socketpair", Arg(0, EQ, socket.AF_UNIX), Arg(1, MASKED_EQ, 0xF, socket.SOCK_STREAM)),
    *("fstat", "newfstatat"),
    *("accept4", "getpeername", "getsockname", "recvfrom", "recvmsg", "shutdown"),
    # That flag would connect a socket whose connection has ended, to any address.
    ("sendto", Arg(3, MASKED_EQ, socket.MSG_FASTOPEN, 0)),
    ("sendmsg", Arg(2, MASKED_EQ, socket.MSG_FASTOPEN, 0)),
    ("getsockopt", Arg(1, EQ, socket.SOL_SOCKET)),
    ("setsockopt", Arg(1, EQ, socket.SOL_SOCKET), Arg(2, EQ, socket.SO_LINGER)),
    ("setsockopt", Arg(1, EQ, socket.IPPROTO_TCP), Arg(2, EQ, socket.TCP_NODELAY)),
    *(("ioctl", Arg(1, EQ, request)) for request in (termios.FIOCLEX, termios.FIONBIO)),
    *(("fcntl", Arg(1, EQ, command)) for command in (fcntl.F_GETFD, fcntl.F_GETFL)),
)
# What libraries import only on first use, by when a proxy can open no file.
_LATE_MODULES = (
    *("_strptime", "ast", "idna.uts46data", "tokenize", "unicodedata"),
    *(f"encodings.{name}" for name in ("ascii", "idna", "latin_1", "punycode", "unicode_escape")),
    *(
        f"encodings.utf_{name}"
        for name in ("8_sig", "16", "16_be", "16_le", "32", "32_be", "32_le")
    ),
    *("dns._asyncio_backend", "dns.rdtypes", "dns.update"),
    *("cryptography.hazmat.backends", "cryptography.hazmat.primitives"),
)


def import_late_modules() -> None:
    for name in _LATE_MODULES:
        folders = getattr(importlib.import_module(name), "__path__", [])
        for module in pkgutil.walk_packages(folders, f"{name}."):
            importlib.import_module(module.name)


def run_proxy(connected: socket.socket, settings: ProxySettings, roots: SSL.Context) -> None:
    """Until the broker closes the link."""
    # Before there is a loop, which would make an io_uring, on which seccomp has no hold.
    confine(settings.scratch, SYSCALLS)
    uvloop.new_event_loop().run_until_complete(serve(connected, settings, roots))


async def serve(connected: socket.socket, settings: ProxySettings, roots: SSL.Context) -> None:
    link = Link(connected, trusts_peer=True)
    broker, tasks = BrokerServiceStub(link.channel), Tasks()
    deps = SandboxDeps(
        settings=settings.netgw,
        tasks=tasks,
        broker=broker,
        vault=VaultClient(GatewayServiceStub(link.channel), "", tasks),
        vmm=link.channel,
        certificates=Certificates(broker),
        dialer=Dialer(settings.netgw, broker, roots),
    )
    servicer, service = ProxyServicer(deps), proxy_pb2.DESCRIPTOR.services_by_name["ProxyService"]
    link.handlers = dict(handler(each, getattr(servicer, each.name)) for each in service.methods)
    await link.closed.wait()
