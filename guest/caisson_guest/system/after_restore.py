"""What makes a restored VM its own: entropy, time and name."""

import asyncio
import fcntl
import os
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from google.protobuf.timestamp_pb2 import Timestamp

from caisson_guest.model.clock_skew import ClockSkew
from caisson_proto.guest.v1 import agent_pb2

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_OWN_ADDRESS = b"127.0.1.1"
_LOCALHOST = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"
_MAX_FILE_BYTES = 4 * 1024 * 1024


class Refresher:
    def __init__(self) -> None:
        self._random = os.open("/dev/urandom", os.O_WRONLY)
        self.hostname = ""
        self._skew = ClockSkew()

    def refresh(self, request: agent_pb2.RefreshRequest) -> None:
        if entropy := request.entropy:
            credited = struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy
            fcntl.ioctl(self._random, _RNDADDENTROPY, bytearray(credited))
            # Without this, the generator keeps the snapshot's key for up to a minute.
            fcntl.ioctl(self._random, _RNDRESEEDCRNG)
        if request.HasField("time"):
            time.clock_settime_ns(time.CLOCK_REALTIME, request.time.ToNanoseconds())
            self._skew = ClockSkew()
        if request.hostname and request.hostname != self.hostname:
            socket.sethostname(request.hostname)
            self.hostname = request.hostname
            # After the reply has gone, and before any later call begins.
            asyncio.get_running_loop().call_soon(record_hostname, request.hostname)

    def correct_clock(self, now: Timestamp) -> None:
        if step := self._skew.step(now.ToNanoseconds() - time.time_ns()):
            time.clock_settime_ns(time.CLOCK_REALTIME, time.time_ns() + step)


def record_hostname(hostname: str) -> None:
    name = hostname.encode()
    _edit("/etc/hostname", lambda _: name + b"\n")
    _edit("/etc/hosts", lambda old: hosts_with(old, name))


def hosts_with(hosts: bytes, hostname: bytes) -> bytes:
    """Replaces the line that names this VM, and keeps what users have added."""
    lines = (hosts or _LOCALHOST).splitlines()
    kept = [line for line in lines if line.split()[:1] != [_OWN_ADDRESS]]
    return b"\n".join([*kept, _OWN_ADDRESS + b"\t" + hostname, b""])


def _edit(path: str, change: Callable[[bytes], bytes]) -> None:
    """Writes in place, which works on a full disk. What root has made of the file is left be."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY, 0o644)
        try:
            size = os.fstat(descriptor).st_size
            if size <= _MAX_FILE_BYTES:
                content = change(os.pread(descriptor, size, 0))
                os.pwrite(descriptor, content, 0)
                if len(content) < size:
                    os.ftruncate(descriptor, len(content))
        finally:
            os.close(descriptor)
