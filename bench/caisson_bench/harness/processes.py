"""The servers that the benchmark starts."""

import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from signal import SIGINT

from caisson_bench.harness.namespaces import Namespace

_TIMEOUT_SECONDS = 120


def listens(namespace: Namespace, address: str, port: int) -> bool:
    with namespace.entered(), socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


@contextmanager
def serving(
    namespace: Namespace,
    command: Sequence[str | Path],
    *,
    log: Path,
    ready: Callable[[], bool],
    env: Mapping[str, str] | None = None,
    stdin: str = "",
) -> Iterator[int]:
    """Starts a server, waits until it is ready, and gives its process id."""
    with namespace.entered(), log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env
        )
    try:
        assert process.stdin
        with process.stdin:
            process.stdin.write(stdin.encode())
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{log.stem} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield process.pid
    finally:
        process.send_signal(SIGINT)
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
