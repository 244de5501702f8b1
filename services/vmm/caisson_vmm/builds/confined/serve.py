"""The life of a confined process. Each call comes on a socket of its own, and ends with it."""

import asyncio
import os
import resource
import socket
import termios
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path

from pyseccomp import EQ, MASKED_EQ, Arg

from caisson_lib.base.confinement import INTERPRETER, Syscall, confine
from caisson_vmm.builds.confined.channel import MAX_ERROR_CHARACTERS, Channel, Message

_MAX_MEMORY_BYTES = 1 << 30
# An event loop, over sockets and files that it is given.
_SYSCALLS: tuple[Syscall, ...] = (
    *INTERPRETER,
    *("epoll_ctl", "epoll_pwait", "epoll_wait", "poll", "pread64"),
    ("dup2", Arg(0, EQ, 1), Arg(1, EQ, 2)),
    *("getpeername", "getsockname", "recvfrom", "recvmsg", "shutdown"),
    # That flag would connect a socket whose connection has ended, to any address.
    ("sendto", Arg(3, MASKED_EQ, socket.MSG_FASTOPEN, 0)),
    ("getsockopt", Arg(1, EQ, socket.SOL_SOCKET)),
    ("setsockopt", Arg(1, EQ, socket.IPPROTO_TCP), Arg(2, EQ, socket.TCP_NODELAY)),
    *(("ioctl", Arg(1, EQ, request)) for request in (termios.FIOCLEX, termios.FIONBIO)),
)


class Refusal(Exception):
    """The message is for the build's user."""

    def __init__(self, message: str, **more: object) -> None:
        self.fields = {"error": message[:MAX_ERROR_CHARACTERS], **more}


class Call:
    def __init__(self, channel: Channel) -> None:
        self.send = channel.send
        self.answers: asyncio.Queue[Message] = asyncio.Queue()


Handler = Callable[[Call, Message], Awaitable[None]]


def serve(calls: socket.socket, scratch: Path, handlers: Mapping[str, Handler]) -> None:
    """All that the handlers import must have been imported."""
    loop = asyncio.new_event_loop()
    # Not RLIMIT_DATA, which leaves out shared mappings.
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    with suppress(ConnectionError):
        # With this the vmm can end it, whatever it has become.
        socket.send_fds(calls, [b"."], [itself := os.pidfd_open(os.getpid())])
        os.close(itself)
        confine(scratch, _SYSCALLS)
        # That was the vmm's log. The number stays taken, so that no warning goes to a socket.
        os.dup2(1, 2)
        loop.run_until_complete(_accept(Channel(calls, takes_descriptors=True), handlers))


async def _accept(calls: Channel, handlers: Mapping[str, Handler]) -> None:
    running = set()
    while True:
        given = socket.socket(fileno=(await calls.receive()).descriptor)
        running.add(task := asyncio.create_task(_answer(Channel(given, True), handlers)))
        task.add_done_callback(running.discard)


async def _answer(channel: Channel, handlers: Mapping[str, Handler]) -> None:
    with closing(channel), suppress(ConnectionError):
        call, request = Call(channel), await channel.receive()
        handling = asyncio.create_task(_handle(handlers[request.fields["call"]], call, request))
        try:
            while True:
                call.answers.put_nowait(await channel.receive())
        finally:
            handling.cancel()
            await asyncio.wait([handling])


async def _handle(handler: Handler, call: Call, request: Message) -> None:
    last: dict[str, object] = {"end": True}
    try:
        await handler(call, request)
    except Refusal as refusal:
        last = refusal.fields
    except Exception as error:
        last = {"error": f"What the build fetched cannot be read ({type(error).__name__})."}
    with suppress(ConnectionError):
        await call.send(Message(last))
