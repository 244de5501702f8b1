"""A file into a sandbox and out again, beside the same over plain TCP to a bare VM."""

import asyncio
import os
import socket
import time
from functools import partial
from statistics import median

from caisson import Client, Sandbox
from caisson.cli.output import note
from caisson_bench.harness.bare import Bare, BareVm
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.sampling import settle, timed
from caisson_lib.base.guest_network import GUEST_ADDRESS
from caisson_lib.settings import Settings

_BYTES = 64 << 20
_PORT = 9000
_PATH = "/tmp/moved"
# Takes a file on one connection, and gives it back on the next.
_SERVER = f"""
import os, socket
listener, buffer = socket.create_server(("", {_PORT})), memoryview(bytearray(1 << 20))
while True:
    with listener.accept()[0] as peer:
        with open("{_PATH}", "wb", 0) as file:
            while count := peer.recv_into(buffer):
                file.write(buffer[:count])
    with listener.accept()[0] as peer, open("{_PATH}", "rb") as file:
        peer.sendfile(file)
        os.unlink("{_PATH}")
"""


def measure(client: Client, settings: Settings, samples: int) -> list[Figure]:
    with Sandbox.create(client=client, on_progress=note) as box:
        settle(client)
        rounds = asyncio.run(_rounds(box, Bare(settings, box.info), samples))
    up, down, plain_up, plain_down = (_BYTES / 1e3 / median(ms) for ms in zip(*rounds, strict=True))
    return [
        Figure(name, value, "MB/s", "plain TCP", plain, at_least=0.7, emulated=box.info.emulated)
        for name, value, plain in [("upload", up, plain_up), ("download", down, plain_down)]
    ]


async def _rounds(box: Sandbox, bare: Bare, samples: int) -> list[list[float]]:
    content, rounds = os.urandom(_BYTES), []
    async with bare.running() as vm:
        await vm.run(["python3", "-c", _SERVER], detach=True)
        # The first round faults in the guests' memory, and is not counted.
        for sample in range(samples + 1):
            note(f"files: sample {sample} of {samples}" if sample else "files: warming up")
            up, _ = timed(partial(box.files.write, _PATH, content))
            down, count = timed(lambda: sum(map(len, box.files.stream(_PATH))))
            box.files.remove(_PATH)
            with _connect(vm) as peer:
                plain_up, _ = timed(partial(_send, peer, content))
            with _connect(vm) as peer:
                plain_down, plain_count = timed(partial(_receive, peer))
            if not count == plain_count == _BYTES:
                raise RuntimeError("The file did not come back whole.")
            rounds.append([up, down, plain_up, plain_down])
    return rounds[1:]


def _connect(vm: BareVm) -> socket.socket:
    for _ in range(600):
        peer = vm.jail.socket()
        peer.settimeout(600)
        if not peer.connect_ex((GUEST_ADDRESS, _PORT)):
            return peer
        peer.close()
        time.sleep(0.1)
    raise RuntimeError("The bare VM's server did not start. Does the template have python3?")


def _send(peer: socket.socket, content: bytes) -> None:
    peer.sendall(content)
    peer.shutdown(socket.SHUT_WR)
    peer.recv(1)


def _receive(peer: socket.socket) -> int:
    return sum(map(len, iter(partial(peer.recv, 1 << 20), b"")))
