"""One run: the same load through Caisson, through mitmdump and straight to the origin.

The routes take turns, and each figure is the median of its rounds, so that a host whose speed
drifts favours none of them.
"""

import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from caisson.cli.output import note
from caisson_bench.gateway import mitm, origin
from caisson_bench.gateway.load import Route, drive
from caisson_bench.gateway.product import Gateway, running_gateway
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.namespaces import Namespace, new_namespace
from caisson_bench.harness.processes import listens, serving
from caisson_host.trial.certificates import Authority
from caisson_lib.settings import load_settings

_IDLE_SANDBOXES = 40


@dataclass(frozen=True)
class _Load:
    name: str
    connections: int
    seconds: float
    rounds: int = 3
    large: bool = False
    at_least: float | None = None


_LOADS = (
    _Load("Gateway requests, 32 connections", 32, 2, at_least=5),
    # With nothing to share a commit with, each request waits for its own audit record.
    _Load("Gateway requests, 1 connection", 1, 0.5),
    # Three busy processes on few cores vary more, so it has more rounds.
    _Load("Gateway bulk download", 1, 1, rounds=9, large=True, at_least=3),
)


def measure() -> list[Figure]:
    settings = load_settings()
    mitmdump = mitm.find_or_install(settings.home.state("bench"))
    secret = secrets.token_hex(20)
    note("Starting an origin, mitmdump, netgw, the vault and PostgreSQL")
    with ExitStack() as stack:
        # Not in /tmp, which may be memory: the audit log's commits are to reach a disk.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        authority = Authority(folder, "origin")
        worker = stack.enter_context(_beside_origin(folder, authority, secret))
        gateway = stack.enter_context(running_gateway(worker, folder, authority.root))
        gateway.set_secret(secret)
        caisson = stack.enter_context(gateway.sandbox())
        baselines = {
            f"mitmdump {mitm.version(mitmdump)}": stack.enter_context(
                mitm.through_mitmproxy(mitmdump, worker, folder, authority.root, secret)
            ),
            "direct": Route(worker, origin.ADDRESS, 443, authority.root.read_text(), secret),
        }
        # First, while netgw has no freed memory in which to hide them.
        note("Memory of idle sandboxes")
        drive(caisson, connections=1, seconds=0)
        idle = _idle_memory(gateway)
        figures = []
        for load in _LOADS:
            note(load.name)
            figures += _compare(load, gateway, caisson, baselines)
        return [*figures, idle]


@contextmanager
def _beside_origin(folder: Path, authority: Authority, secret: str) -> Iterator[Namespace]:
    """A namespace from which the origin, and nothing else, can be reached."""
    with new_namespace() as worker, new_namespace() as far:
        worker.connect("uplink", far, "eth0")
        worker.ip(f"address add {origin.CLIENT_ADDRESS}/24 dev uplink")
        far.ip(f"address add {origin.ADDRESS}/24 dev eth0")
        with serving(
            far,
            [sys.executable, "-P", origin.__file__, authority.issue([origin.HOST])],
            log=folder / "origin.log",
            ready=lambda: listens(worker, origin.ADDRESS, 443),
            stdin=secret,
        ):
            yield worker


def _idle_memory(gateway: Gateway) -> Figure:
    """Each sandbox makes one request with its secret, and then nothing."""
    before = gateway.resident_bytes()
    with ExitStack() as stack:
        for _ in range(_IDLE_SANDBOXES):
            drive(stack.enter_context(gateway.sandbox()), connections=1, seconds=0)
        each = (gateway.resident_bytes() - before) / _IDLE_SANDBOXES
    return Figure("Gateway memory per idle sandbox", each / 1e6, "MB", at_most=1)


def _compare(
    load: _Load, gateway: Gateway, caisson: Route, baselines: Mapping[str, Route]
) -> list[Figure]:
    audited = gateway.audited_uses()
    routes = {"caisson": caisson, **baselines}
    rounds = [
        {
            name: drive(route, connections=load.connections, seconds=load.seconds, large=load.large)
            for name, route in routes.items()
        }
        for _ in range(load.rounds)
    ]
    if gateway.audited_uses() - audited < sum(each["caisson"].requests for each in rounds):
        raise RuntimeError("The audit log holds fewer uses of the secret than the origin saw.")
    scale, unit = (origin.LARGE_BYTES / 1e6, "MB/s") if load.large else (1.0, "requests/s")
    rate = {name: scale * median(each[name].per_second for each in rounds) for name in routes}
    return [
        Figure(
            load.name,
            rate["caisson"],
            unit,
            baseline_name=name,
            baseline=rate[name],
            at_least=None if name == "direct" else load.at_least,
        )
        for name in baselines
    ]
