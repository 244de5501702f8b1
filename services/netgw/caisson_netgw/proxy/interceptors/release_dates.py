"""Hides the releases that are newer than a rule's cutoff from an index, and refuses their files."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from packaging.utils import canonicalize_name

from caisson_lib.policy.cutoffs import format_time
from caisson_lib.policy.decisions import DatedRule
from caisson_lib.policy.registry_routes import (
    PYPI_INDEX,
    REGISTRIES,
    RegistryRequest,
    Resource,
    registry_request,
)
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.refusal import Refusal, denied
from caisson_netgw.policy.releases import npm, pypi
from caisson_netgw.policy.releases.times import UNKNOWN, ReleaseTimes
from caisson_netgw.protocols.http import GuestSide, HttpResponse, field
from caisson_netgw.protocols.json_reader import compact
from caisson_netgw.proxy.interceptors.buffers import Reservation, reserved
from caisson_netgw.proxy.interceptors.index_lookup import Index, IndexRequest, NoIndex, look_up
from caisson_netgw.proxy.interceptors.interface import Exchange, Forward, Interceptor
from caisson_netgw.sandbox.state import SandboxState
from caisson_proto.api.v1.audit_pb2 import AUDIT_OUTCOME_ALLOWED

T = TypeVar("T")

_JSON = b"application/json"
_TURN_SECONDS = 0.002
_WRITE_CHARACTERS = 64 * 1024
_REGISTRY_OF = {host: registry for registry, hosts in REGISTRIES.items() for host in hosts}

_times: WeakKeyDictionary[SandboxState, defaultdict[str, ReleaseTimes]] = WeakKeyDictionary()


def interceptor_for(exchange: Exchange) -> Interceptor | None:
    host, request = exchange.host, exchange.request
    if host.text not in _REGISTRY_OF or isinstance(request, IndexRequest):
        return None
    now = time.time()
    dated = exchange.session.sandbox.policy.cutoff(host, now)
    if not dated:
        return partial(_until_dated, exchange)
    asked = registry_request(host.text, request.method.decode(), request.target.decode("latin-1"))
    assert asked, "the policy refuses any other"
    return None if asked.resource is Resource.OTHER else _Dated(exchange, asked, dated, now).run


async def _until_dated(exchange: Exchange, guest: GuestSide, forward: Forward) -> None:
    def check(policy: EffectivePolicy) -> None:
        if dated := policy.cutoff(exchange.host, time.time()):
            raise denied(f"Releases are now hidden by {dated}.", dated.rule)

    with exchange.session.sandbox.enforcing(check, exchange.record):
        await forward(guest)


async def _paced(steps: Iterable[T]) -> AsyncIterator[T]:
    """Lets the loop serve others between the steps."""
    turn_ends = time.perf_counter() + _TURN_SECONDS
    for step in steps:
        yield step
        if time.perf_counter() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.perf_counter() + _TURN_SECONDS


async def _run(steps: Iterable[None]) -> None:
    async for _ in _paced(steps):
        pass


class _Dated:
    def __init__(
        self, exchange: Exchange, asked: RegistryRequest, dated: DatedRule, now: float
    ) -> None:
        self._exchange = exchange
        self._sandbox = exchange.session.sandbox
        self._asked = asked
        self._dated = dated
        self._last = dated.cutoff.last_second(now)
        # The newest that what is being sent can be.
        self._newest: float = self._last
        registries = _times.setdefault(self._sandbox, defaultdict(ReleaseTimes))
        self._times = registries[_REGISTRY_OF[exchange.host.text]]
        self._looked_up = ""

    async def run(self, guest: GuestSide, forward: Forward) -> None:
        with self._sandbox.enforcing(self._check, self._exchange.record):
            try:
                if self._asked.file:
                    await self._judge_file()
                    await forward(guest)
                else:
                    async with reserved(self._sandbox) as reservation:
                        await self._answer(guest, *await self._document(reservation))
            except NoIndex as error:
                await self._pass_on(guest, error)

    def _check(self, policy: EffectivePolicy) -> None:
        dated = policy.cutoff(self._exchange.host, now := time.time())
        if dated and dated.cutoff.last_second(now) < self._newest:
            raise denied(f"More releases are now hidden by {dated}.", dated.rule)

    def _hidden(self, what: str, status: int = 404) -> Refusal:
        last = format_time(self._last)
        message = f"{what}, and {self._dated} hides releases after {last}."
        refusal = denied(message, self._dated.rule)
        refusal.status = status
        return refusal

    async def _judge_file(self) -> None:
        file, of_npm = self._asked.file, self._asked.resource is Resource.NPM_FILE
        released, failure = self._times.of(file), None
        for package in [self._asked.package] if of_npm else pypi.projects_of(file):
            if released not in (None, UNKNOWN):
                break
            try:
                async with reserved(self._sandbox) as reservation:
                    await (self._npm_package if of_npm else self._simple_index)(
                        reservation, package
                    )
            except NoIndex as error:
                failure = failure if error.response.status == 404 else error
            released = self._times.of(file)
        if released is None and failure:
            raise failure
        if released is None or released == UNKNOWN:
            raise self._hidden("The index gives no date for this file", 403)
        if released > self._last:
            raise self._hidden(f"This file was released at {format_time(int(released))}", 403)
        self._newest = released

    async def _document(self, reservation: Reservation) -> tuple[bytes, Iterable[str]]:
        """Its media type, and its text."""
        asked = self._asked
        if asked.resource is Resource.PYPI_JSON:
            return _JSON, await self._json_api(reservation, canonicalize_name(asked.package))
        if asked.resource is Resource.PYPI_SIMPLE:
            project, index = await self._simple_index(reservation, canonicalize_name(asked.package))
            if not project.shown:
                raise self._hidden("The project has no older release")
            if self._accepts(pypi.SIMPLE_JSON) or self._accepts(pypi.LATEST_JSON):
                return pypi.SIMPLE_JSON, project.json(index.reader())
            return b"text/html; charset=utf-8", project.html(index.reader())
        package, index = await self._npm_package(reservation, asked.package)
        if not package.shown:
            raise self._hidden("The package has no older version")
        if asked.resource is Resource.NPM_TAGS:
            return _JSON, [compact(package.tags)]
        if asked.version:
            if (version := package.tags.get(asked.version, asked.version)) not in package.shown:
                raise self._hidden("The package has no older version or tag of that name")
            return _JSON, package.version(index.reader(), version)
        short = self._accepts(npm.ABBREVIATED)
        text = package.document(index.reader(), abbreviated=short)
        return npm.ABBREVIATED if short else _JSON, text

    def _accepts(self, kind: bytes) -> bool:
        offers = self._exchange.request.tokens(b"accept")
        return any(offer.partition(b";")[0].strip() == kind for offer in offers)

    async def _look_up(
        self, reservation: Reservation, host: str, path: str, accept: bytes = _JSON
    ) -> Index:
        self._looked_up = self._looked_up or path
        return await look_up(self._exchange, reservation, host, path, accept)

    async def _npm_package(
        self, reservation: Reservation, name: str
    ) -> tuple[npm.NpmPackage, Index]:
        path = "/" + name.replace("/", "%2f")
        index = await self._look_up(reservation, self._exchange.host.text, path)
        package = npm.NpmPackage(name, self._last)
        await _run(package.scan(index.reader()))
        self._times.remember(name, bytes(package.entries))
        return package, index

    async def _simple_index(
        self, reservation: Reservation, name: str
    ) -> tuple[pypi.SimpleIndex, Index]:
        index = await self._look_up(reservation, PYPI_INDEX, f"/simple/{name}/", pypi.SIMPLE_JSON)
        project = pypi.SimpleIndex(name, self._last)
        await _run(project.scan(index.reader()))
        self._times.remember(name, bytes(project.entries))
        return project, index

    async def _json_api(self, reservation: Reservation, name: str) -> Iterable[str]:
        async def read(version: str) -> tuple[pypi.JsonApi, Index]:
            path = "/".join(filter(None, ("/pypi", name, version, "json")))
            index, api = (
                await self._look_up(reservation, PYPI_INDEX, path),
                pypi.JsonApi(self._last),
            )
            await _run(api.scan(index.reader()))
            return api, index

        api, first = await read(self._asked.version)
        release = first
        if not self._asked.version and api.latest not in ("", api.described):
            api, release = await read(api.latest)
        if not api.described_is_shown:
            raise self._hidden("There is no such older release")
        return api.document(release.reader(), None if self._asked.version else first.reader())

    async def _answer(self, guest: GuestSide, kind: bytes, text: Iterable[str]) -> None:
        record = self._exchange.record
        if record.path != self._looked_up:  # Or else the lookup's record stands for it.
            record.outcome = AUDIT_OUTCOME_ALLOWED
            self._sandbox.audit.note(record)
        # With no validator, no later request can be conditional, or ask for a range of this.
        fields = [field(b"Content-Type", kind), field(b"Cache-Control", b"no-store")]
        response = HttpResponse(200, b" OK", b"1.1", fields)
        response.has_body = self._exchange.request.method != b"HEAD"
        guest.respond(response)
        gathered: list[str] = []
        size = 0
        async for piece in _paced(text if response.has_body else ()):
            gathered.append(piece)
            if (size := size + len(piece) + 1) >= _WRITE_CHARACTERS:
                await _write(guest, gathered)
                size = 0
        await _write(guest, gathered)
        await guest.finish([])

    async def _pass_on(self, guest: GuestSide, error: NoIndex) -> None:
        response = error.response
        response.set_length(len(error.body))
        response.has_body = self._exchange.request.method != b"HEAD"
        guest.respond(response)
        if response.has_body and error.body:
            await guest.write(error.body)
        await guest.finish([])


async def _write(guest: GuestSide, gathered: list[str]) -> None:
    if data := "".join(gathered).encode(errors="replace"):
        await guest.write(data)
    gathered.clear()
