"""Records responses, and replays them.

A miss goes to the store as fast as its host sends it, and the guest that asked reads it from there
as any other would. So it gets what they get, and cannot hold them up by reading slowly.
"""

import asyncio
from contextlib import ExitStack, suppress

from caisson_lib.base.tasks import concurrently
from caisson_lib.policy.hosts import Address
from caisson_netgw.policy import recorded_requests, recorded_responses, request_checks
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.recorded_requests import Bound
from caisson_netgw.policy.refusal import Refusal, blocked, denied, failed, malformed
from caisson_netgw.protocols import git_fetch
from caisson_netgw.protocols.http import Field, GuestSide, HttpResponse
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.proxy.interceptors.interface import Exchange, Forward, GuestWrapper, Interceptor
from caisson_netgw.proxy.recorded_response import RecordedResponse
from caisson_netgw.secrets.aws.requests import signing_for
from caisson_netgw.secrets.held_body import read_body
from caisson_netgw.secrets.neutral import Swap, neutral_for
from caisson_netgw.secrets.redact.decompress import applied

# Room for a fetch of over 100,000 refs.
_MAX_BODY = 8 << 20
_KEEPALIVE_SECONDS = 5


def interceptor_for(exchange: Exchange) -> Interceptor | None:
    policy = exchange.session.sandbox.policy
    if not (policy.record or policy.replay):
        return None

    async def intercept(guest: GuestSide, forward: Forward) -> None:
        if recorded_requests.is_read(exchange.request):
            with ExitStack() as exits:
                await _Read(exchange, guest, exits).run(forward)
            return
        what = "A WebSocket" if b"upgrade" in exchange.request.values else "This kind of request"
        recorded_requests.check_online(exchange.session.sandbox.policy, what)
        exchange.record.reason = exchange.record.reason or f"{what} is not recorded."
        await forward(guest)

    return intercept


def _for_body(swap: Swap, response: HttpResponse) -> Swap:
    """A compressed body may show a placeholder as it is, but its checksum covers that."""
    return Swap({}) if applied(response.tokens(b"content-encoding")) else swap


class _Read:
    """A request of a kind that recordings hold."""

    def __init__(self, exchange: Exchange, guest: GuestSide, exits: ExitStack) -> None:
        self._exchange = exchange
        self._session, self._host = exchange.session, exchange.host
        self._request, self._record = exchange.request, exchange.record
        self._sandbox = sandbox = exchange.session.sandbox
        self._guest = guest
        self._addresses: list[Address | None] = []
        self._exits = exits
        self._bound = self._bound_secrets(sandbox.policy)
        self._recordings = sandbox.policy.record, sandbox.policy.replay
        held = {secret.name: secret.placeholder for secret in sandbox.policy.secrets}
        self._neutral = neutral_for(sandbox.policy.revoked | held)
        exits.enter_context(sandbox.enforcing(self._check, self._record))

    async def run(self, forward: Forward) -> None:
        session, request, policy = self._session, self._request, self._sandbox.policy
        body = await self._body() if request.has_body else b""
        recorded_requests.normalise(request, self._host, session.port, session.tls, body)
        keys = recorded_requests.keys(request, session.tls, body, self._bound, self._signature())
        self._recorded = RecordedResponse(self._sandbox, keys)
        opened = await self._recorded.open()
        stored = opened.state == opened.STATE_STORED
        if opened.state == opened.STATE_CLAIMED:
            await self._fetch(forward, body)
        elif opened.state == opened.STATE_GROWING or (stored and policy.replay):
            await self._replay(opened.head, opened.size if stored else None)
        elif policy.record:
            await forward(_Live(self._guest, body))
        elif opened.state == opened.STATE_BUSY:
            raise failed("The response is still being recorded. Try again shortly.", 503)
        else:
            raise recorded_requests.refusal(
                policy, "The recording has no response to this request."
            )

    def _bound_secrets(self, policy: EffectivePolicy) -> list[Bound]:
        host, session, request = self._host, self._session, self._request
        place = host, session.port, session.tls, request.method.decode()
        target = request.target.decode("latin-1")
        return [
            Bound(
                secret.name,
                secret.depth,
                secret.placeholder if request_checks.may_carry(secret, *place, target) else b"",
            )
            for secret in policy.secrets
            if secret.is_bound_to(host)
        ]

    def _check(self, policy: EffectivePolicy) -> None:
        if (policy.record, policy.replay) != self._recordings:
            raise denied("The sandbox's recordings were changed.")
        if set(self._bound_secrets(policy)) != set(self._bound):
            raise denied(f"The sandbox's secrets for {self._host} were changed.")
        for address in self._addresses:
            policy.resolved(address, self._session.port, self._host)

    async def _body(self) -> bytes:
        """It is part of the key, so all of it is read first."""
        request, hold = self._request, self._exits.enter_context(self._sandbox.held_bodies.hold())

        def check_size(_: bytes) -> None:
            if hold.size > _MAX_BODY:
                raise blocked("record", f"A recorded request may have {_MAX_BODY >> 20} MiB.", 413)

        body = bytes(await read_body(self._guest, request, hold, check_size))
        if not recorded_requests.is_git_fetch(request):
            return body
        if request.tokens(b"content-encoding") == [b"gzip"]:
            try:
                body = git_fetch.gunzipped(body, _MAX_BODY)
            except BadMessage as error:
                raise malformed(f"The request {error}.") from None
            hold.resize(len(body))
            check_size(body)
            request.drop(b"content-encoding")
        return git_fetch.without_agent(body)

    def _signature(self) -> bytes:
        """If the gateway will sign the request for AWS: what it keeps of the guest's signature."""
        carried = {each.placeholder for each in self._bound}
        signing = signing_for(
            self._request, [s for s in self._sandbox.policy.secrets if s.placeholder in carried]
        )
        if not signing or (claim := signing.claim).presigned:
            return b""
        return b" ".join([claim.key_id, claim.region, claim.service, *sorted(claim.signed_headers)])

    async def _fetch(self, forward: Forward, body: bytes) -> None:
        recorder = _Recorder(self._exchange, self._guest, body, self._recorded, Swap(self._neutral))
        metered = self._sandbox.share.metered

        async def follow() -> None:
            if head := await recorder.first_write:
                await self._serve(self._own_head(head), 0)

        async def fetch() -> None:
            async with concurrently(recorder.keep_claim()):
                await forward(recorder)

        fetching, following = (asyncio.create_task(metered(work())) for work in (fetch, follow))
        try:
            await asyncio.wait([fetching, following], return_when=asyncio.FIRST_EXCEPTION)
            if not fetching.done() and isinstance(following.exception(), Refusal):
                # A write that failed ends the reading first, and only the write says why.
                await asyncio.wait([fetching], timeout=1)
            for task in (fetching, following):
                if task.done():
                    task.result()
        finally:
            recorder.close()
            fetching.cancel()
            following.cancel()
            await asyncio.gather(fetching, following, return_exceptions=True)

    async def _replay(self, head: bytes, size: int | None) -> None:
        response = self._own_head(head)
        if size is not None and response.has_body:
            response.set_length(size)
            response.has_body = size > 0
        start = recorded_responses.narrow(self._request, response)
        self._record.reason = "Answered from a recording."
        await self._sandbox.audit.allow(self._record)
        await self._serve(response, start)

    def _own_head(self, stored: bytes) -> HttpResponse:
        """As this sandbox gets it, if it may reach the addresses that it came from."""
        head = self._swap().whole(stored)
        response, self._addresses = recorded_responses.decode(head, self._request.method)
        self._check(self._sandbox.policy)
        return response

    def _swap(self) -> Swap:
        return Swap({neutral: own for own, neutral in self._neutral.items()})

    async def _serve(self, response: HttpResponse, offset: int) -> None:
        guest, swap = self._guest, _for_body(self._swap(), response)
        end = None if response.length is None else offset + response.length
        ended = not response.has_body
        guest.respond(response)
        while not ended:
            piece = await self._recorded.read(offset, end)
            offset += len(piece.data)
            ended = piece.ended or offset == end
            if data := swap.feed(piece.data, last=ended):
                await guest.write(data)
            else:
                guest.flush()
        if end is not None and offset != end:
            raise failed("The recorded response is shorter than it says. Delete the recording.")
        await guest.finish([])


class _Live(GuestWrapper):
    """Gives the host the normalised body, and the guest the host's own response."""

    def __init__(self, guest: GuestSide, body: bytes) -> None:
        super().__init__(guest)
        self._body = body

    @property
    def trailers(self) -> list[Field]:
        return []

    async def read(self) -> bytes:
        body, self._body = self._body, b""
        return body

    def respond(self, response: HttpResponse) -> None:
        if response.status >= 200:
            recorded_responses.drop_session(response)
            self.guest.respond(response)


class _Recorder(_Live):
    """Writes the response under a claim, or gives the claim up if it is not one to keep."""

    def __init__(
        self,
        exchange: Exchange,
        guest: GuestSide,
        body: bytes,
        recorded: RecordedResponse,
        swap: Swap,
    ) -> None:
        super().__init__(guest, body)
        # The head, once it can be read back. Empty if the response is not recorded.
        self.first_write: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._exchange = exchange
        self._recorded = recorded
        self._swap = swap
        self._claimed = True
        self._passing = False
        self._head = b""
        self._owed: int | None = None
        self._last = b""
        self._end = b""
        self._checks_end = False

    def close(self) -> None:
        if self._claimed:
            self._claimed = False
            self._recorded.abandon()

    async def keep_claim(self) -> None:
        while True:
            await asyncio.sleep(_KEEPALIVE_SECONDS)
            if self._claimed:
                with suppress(Refusal):  # The next write fails too.
                    await self._recorded.write()

    def respond(self, response: HttpResponse) -> None:
        if response.status < 200:
            return
        request, record = self._exchange.request, self._exchange.record
        has_login = bool(record.secrets) or b"authorization" in request.values
        if not recorded_responses.is_recordable(request, response, has_login=has_login):
            self.close()
            self._passing = True
            self.first_write.set_result(b"")
            super().respond(response)
            return
        head = recorded_responses.encode(response, request.method, self._exchange.session.addresses)
        self._head, self._owed = self._swap.whole(head), response.length
        self._swap = _for_body(self._swap, response)
        self._checks_end = recorded_requests.is_git_fetch(request) and response.status == 200

    def flush(self) -> None:
        if self._passing:
            self.guest.flush()

    async def drain(self) -> None:
        if self._passing:
            await self.guest.drain()

    async def write(self, data: bytes) -> None:
        if self._passing:
            await self.guest.write(data)
            return
        if self._owed is not None:
            self._owed -= len(data)
            if self._owed < 0:
                raise BadMessage("is longer than its Content-Length")
        self._end = (self._end + data[-git_fetch.END_BYTES :])[-git_fetch.END_BYTES :]
        if self._owed == 0:
            # A client leaves once it has the last byte, so that waits until all is durable.
            self._last += data
        else:
            await self._store(self._swap.feed(data))

    async def finish(self, trailers: list[Field]) -> None:
        if self._passing:
            await self.guest.finish(trailers)
            return
        if self._owed:
            raise BadMessage("ends before its Content-Length")
        if self._checks_end and not git_fetch.ends_whole(self._end):
            raise BadMessage("ends in an error of git's")
        await self._store(self._swap.feed(self._last, last=True), last=True)
        self._claimed = False

    async def _store(self, data: bytes, *, last: bool = False) -> None:
        first = not self.first_write.done()
        await self._recorded.write(self._head if first else b"", data, last=last)
        if first:
            self.first_write.set_result(self._head)
