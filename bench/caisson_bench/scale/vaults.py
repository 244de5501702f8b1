"""Uses of one secret, through one vault or two, and with or without a stream of creates.

The vaults and PostgreSQL are real. The benchmark calls them as gateways and a scheduler would. All
uses count against one rate and one budget, which is the most that replicas can have to share.
"""

import asyncio
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from signal import SIGUSR1, SIGUSR2
from statistics import median
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc
import uvloop

from caisson.cli.output import note
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.processes import listens, serving
from caisson_bench.harness.sampling import percentile
from caisson_bench.scale.cluster import Site, new_site
from caisson_lib.base.home import Home
from caisson_lib.rpc.caller import CALLER
from caisson_lib.rpc.dial import dial, opened
from caisson_proto.api.v1 import audit_pb2, secret_pb2
from caisson_proto.api.v1.audit_pb2_grpc import AuditServiceStub
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.policy_pb2 import Policy, Rule
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN
from caisson_proto.api.v1.secret_pb2_grpc import SecretServiceStub
from caisson_proto.vault.v1 import gateway_pb2, grant_pb2
from caisson_proto.vault.v1.gateway_pb2_grpc import GatewayServiceStub
from caisson_proto.vault.v1.grant_pb2_grpc import GrantServiceStub

_DELAY_MS = 2
_GATEWAYS = 8
# The requests that a gateway has waiting, when they come as fast as they are answered.
_CONNECTIONS = 16
_STEADY_USES = 200
_CREATES = 50
_SECRET, _HOST = "TOKEN", "api.example.com"


@dataclass(frozen=True)
class Size:
    rounds: int = 5
    seconds: float = 2


class _Setup(NamedTuple):
    vaults: int
    creates: bool

    def __str__(self) -> str:
        vaults = "one vault" if self.vaults == 1 else "two vaults"
        return f"{vaults}{f' and {_CREATES} creates/s' * self.creates}"


_BASELINE = _Setup(1, creates=False)
_COMPARED = _Setup(2, creates=False), _Setup(1, creates=True), _Setup(2, creates=True)


def measure(size: Size) -> list[Figure]:
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        new_site(Path(folder)) as site,
        _servers(site) as (relay, sockets),
    ):
        return uvloop.run(_compare(size, relay, sockets))


@contextmanager
def _servers(site: Site) -> Iterator[tuple[int, list[str]]]:
    """Gives the relay's process id, and the vaults' sockets."""
    python = [sys.executable, "-P", "-m"]
    shared = {name: text for name, text in os.environ.items() if not name.startswith("CAISSON_")}
    shared["CAISSON_DATABASE_URL"] = url = site.relayed_url("postgres")
    shared["CAISSON_VAULT_ROOT_KEY_FILE"] = str(site.folder / "root-keys.json")
    shared["CAISSON_RUNTIME_DIR"] = str(runtime := site.folder / "run")
    port = urlsplit(url).port or 0
    with ExitStack() as stack:
        route = map(str, (port, site.socket, _DELAY_MS))
        command, log = [*python, "caisson_bench.harness.delay", *route], site.folder / "relay.log"
        ready = partial(listens, site.namespace, "127.0.0.1", port)
        relay = stack.enter_context(serving(site.namespace, command, log=log, ready=ready))
        sockets = []
        for home in (Home(site.folder / name) for name in ("first", "second")):
            socket, log = runtime / home.id / "vault.sock", home.path.with_suffix(".log")
            command, env = [*python, "caisson_vault"], shared | {"CAISSON_HOME": str(home.path)}
            vault = serving(site.namespace, command, log=log, ready=socket.exists, env=env)
            stack.enter_context(vault)
            sockets.append(f"unix:{socket}")
        yield relay, sockets


async def _compare(size: Size, relay: int, sockets: list[str]) -> list[Figure]:
    CALLER.set(Caller(key_id="key_bench", role=ROLE_ADMIN))
    figures: list[Figure] = []
    async with AsyncExitStack() as stack:
        load = _Load([await stack.enter_async_context(dial(each, "vault")) for each in sockets])
        await load.prepare()
        for distance, signal in (("no delay", SIGUSR2), (f"{_DELAY_MS} ms added", SIGUSR1)):
            note(f"vaults: uses of a secret, {distance}")
            os.kill(relay, signal)
            await load.run(_COMPARED[-1], size.seconds)  # Makes connections and plans.
            rates: dict[_Setup, list[float]] = defaultdict(list)
            times: dict[_Setup, list[float]] = defaultdict(list)
            for _ in range(size.rounds):
                for setup in (_BASELINE, *_COMPARED):
                    times[setup] += await load.run(setup, size.seconds, _STEADY_USES)
                    batches = len(await load.run(setup, size.seconds))
                    rates[setup].append(batches * _CONNECTIONS / size.seconds)
            for setup in _COMPARED:
                name, against = f"{setup}, {distance}", str(_BASELINE)
                for rank in (50, 95):
                    own, usual = (percentile(times[each], rank) for each in (setup, _BASELINE))
                    figures.append(Figure(f"A use, p{rank}, {name}", own, "ms", against, usual))
                own, usual = median(rates[setup]), median(rates[_BASELINE])
                figures.append(Figure(f"Most uses, {name}", own, "uses/s", against, usual))
        await load.check()
    return figures


async def _ticks(seconds: float, interval: float, offset: float = 0) -> AsyncIterator[None]:
    """At the interval, or at once where the caller is late."""
    start = time.monotonic()
    for number in count(offset):
        await asyncio.sleep(max(start + number * interval - time.monotonic(), 0))
        if time.monotonic() > start + seconds:
            return
        yield


class _Load:
    def __init__(self, channels: Sequence[grpc.aio.Channel]) -> None:
        self._gateways = [GatewayServiceStub(channel) for channel in channels]
        self._grants = [GrantServiceStub(channel) for channel in channels]
        self._secrets, self._audit = SecretServiceStub(channels[0]), AuditServiceStub(channels[0])
        self._numbers = count()
        self._revision = self._allowed = 0

    async def prepare(self) -> None:
        request = secret_pb2.SetSecretRequest(
            name=_SECRET, value="a-value-to-inject", rate="1000000000/min", budget=10**12
        )
        request.binding.hosts.append(_HOST)
        self._revision = int((await self._secrets.SetSecret(request)).secret.etag)
        for number in range(_GATEWAYS):
            await self._grant(0, f"steady-{number}")

    async def run(self, setup: _Setup, seconds: float, per_second: int = 0) -> list[float]:
        """The milliseconds of each batch: of one use at a steady rate, or of many with no pause."""
        times: list[float] = []
        async with asyncio.TaskGroup() as group:
            for number in range(_GATEWAYS):
                interval = _GATEWAYS / per_second if per_second else 0
                ticks = _ticks(seconds, interval, number / _GATEWAYS)
                batch = self._batch(f"steady-{number}", 1 if per_second else _CONNECTIONS)
                group.create_task(self._send(number % setup.vaults, batch, ticks, times))
            if setup.creates:
                async for _ in _ticks(seconds, 1 / _CREATES):
                    group.create_task(self._live(setup.vaults))
        return times

    async def _send(
        self,
        vault: int,
        batch: gateway_pb2.RecordEgressRequest,
        ticks: AsyncIterator[None],
        times: list[float],
    ) -> None:
        """One batch at a time on a stream, as a busy gateway does."""
        answered = asyncio.Event()

        async def batches() -> AsyncIterator[gateway_pb2.RecordEgressRequest]:
            async for _ in ticks:
                started = time.perf_counter()
                yield batch
                await answered.wait()
                answered.clear()
                times.append((time.perf_counter() - started) * 1000)

        async with opened(self._gateways[vault].StreamEgress(batches())) as responses:
            async for response in responses:
                self._count(batch, response)
                answered.set()

    async def _live(self, vaults: int) -> None:
        """All that a sandbox which uses the secret once asks of the vault."""
        number = next(self._numbers)
        batch = self._batch(sandbox_id := f"brief-{number}", 1)
        await self._grant(number % vaults, sandbox_id)
        self._count(batch, await self._gateways[(number + 1) % vaults].RecordEgress(batch))
        request = grant_pb2.RevokeGrantRequest(sandbox_id=sandbox_id)
        await self._grants[number % vaults].RevokeGrant(request)

    async def _grant(self, vault: int, sandbox_id: str) -> None:
        policy = Policy(allow=[Rule(host=_HOST)])
        await self._grants[vault].IssueGrant(
            grant_pb2.IssueGrantRequest(
                sandbox_id=sandbox_id, worker_id="worker", policy=policy, secrets=[_SECRET]
            )
        )

    def _batch(self, sandbox_id: str, size: int) -> gateway_pb2.RecordEgressRequest:
        record = audit_pb2.AuditRecord(
            kind=audit_pb2.AUDIT_KIND_REQUEST, sandbox_id=sandbox_id, host=_HOST, secrets=[_SECRET]
        )
        use = gateway_pb2.SecretUse(record=record, revisions=[self._revision])
        return gateway_pb2.RecordEgressRequest(worker_id="worker", uses=[use] * size)

    def _count(
        self, batch: gateway_pb2.RecordEgressRequest, response: gateway_pb2.RecordEgressResponse
    ) -> None:
        if response.refusals:
            raise RuntimeError(f"The vault refused a use: {response.refusals[0].message}")
        self._allowed += len(batch.uses)

    async def check(self) -> None:
        uses = (
            await self._secrets.GetSecret(secret_pb2.GetSecretRequest(name=_SECRET))
        ).secret.uses
        if uses != self._allowed:
            raise RuntimeError(f"The vaults allowed {self._allowed} uses, and counted {uses}.")
        result = audit_pb2.VerifyAuditResponse()
        while not result.done:
            request = audit_pb2.VerifyAuditRequest(after=result.next_after)
            if (result := await self._audit.VerifyAudit(request)).problem:
                raise RuntimeError(f"The audit log does not verify. {result.problem}")
