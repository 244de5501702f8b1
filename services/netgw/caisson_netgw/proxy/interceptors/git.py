"""Holds a push to the refs that the git rules allow. The policy has already judged its URL."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from caisson_lib.policy.git_routes import Action
from caisson_lib.policy.paths import Segments
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.refusal import Refusal, blocked, denied
from caisson_netgw.protocols import git
from caisson_netgw.protocols.http import GuestSide, HttpRequest, HttpResponse, field
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.proxy.interceptors.buffers import reserved
from caisson_netgw.proxy.interceptors.interface import Exchange, Forward, GuestWrapper, Interceptor
from caisson_netgw.secrets.redact.decompress import decoders
from caisson_netgw.secrets.redact.filters import ending, through
from caisson_proto.api.v1.audit_pb2 import AuditRecord

_MAX_LFS_BATCH_BYTES = 1024 * 1024
# As much as is parsed, or as many refs as are judged, in one turn of the loop.
_SLICE_BYTES = 32 * 1024
_SLICE_COMMANDS = 32
_OTHER_REF = "Caisson gateway: Not sent, since another ref of this push is refused."


def interceptor_for(exchange: Exchange) -> Interceptor | None:
    request, policy = exchange.request, exchange.session.sandbox.policy
    if not policy.has_git_rules(exchange.host):
        return partial(_unread, exchange) if request.has_body else None
    method, target = request.method.decode(), request.target.decode("latin-1")
    asked = policy.git_request(exchange.host, method, target)
    if asked and asked.action is Action.PUSH:
        return _Push(exchange, asked.repository).run
    if asked and asked.action is Action.LFS_BATCH:
        return partial(_lfs_batch, exchange, asked.repository)
    return None


async def _unread(exchange: Exchange, guest: GuestSide, forward: Forward) -> None:
    """A guest could start a push, and hold back its commands until after a git rule has come."""

    def check(policy: EffectivePolicy) -> None:
        if policy.has_git_rules(exchange.host):
            raise denied(f"Git rules now hold for {exchange.host}.")

    with exchange.session.sandbox.enforcing(check, exchange.record):
        await forward(guest)


class _ReadAhead(GuestWrapper):
    """A body that is judged before it is sent. It goes on decoded, as the gateway saw it."""

    def __init__(self, guest: GuestSide, request: HttpRequest) -> None:
        super().__init__(guest)
        codings = request.tokens(b"content-encoding")
        if codings and (codings not in ([b"gzip"], [b"x-gzip"]) or request.version == b"1.0"):
            raise BadMessage("has an encoding that git does not use")
        self._filters = decoders(codings)
        self._pieces: Iterator[bytes] = iter(())
        self._ended = False
        self._start = b""
        request.drop(b"content_encoding")  # CGI gives it the same name.
        if codings:
            request.drop(b"content-encoding")
            request.set_length(None)
        if b"100-continue" in request.tokens(b"expect") and request.version != b"1.0":
            request.drop(b"expect")
            guest.respond(HttpResponse(100, b" Continue", b"1.1", []))
            guest.flush()

    @property
    def ready(self) -> bool:
        return bool(self._start) or (not self._filters and self.guest.ready)

    def unread(self, data: bytes) -> None:
        self._start = data + self._start

    async def read(self) -> bytes:
        if start := self._start:
            self._start = b""
            return start
        while True:
            for piece in self._pieces:
                if self._filters:
                    await asyncio.sleep(0)  # One chunk can inflate a thousandfold.
                if piece:
                    return piece
            if self._ended:
                return b""
            data = await self.guest.read()
            self._ended = not data
            self._pieces = through(self._filters, data) if data else ending(self._filters)


class _Push:
    def __init__(self, exchange: Exchange, repository: Segments) -> None:
        self._exchange = exchange
        self._sandbox = exchange.session.sandbox
        self._repository = repository

    async def run(self, guest: GuestSide, forward: Forward) -> None:
        async with reserved(self._sandbox) as reservation:
            parser, push = git.PushParser(), None
            try:
                body = _ReadAhead(guest, self._exchange.request)
                while not push:
                    if not (data := await body.read()):
                        raise BadMessage("ends inside its commands")
                    body.unread(data[_SLICE_BYTES:])
                    # A command takes more room once it is parsed.
                    await reservation.grow(4 * min(len(data), _SLICE_BYTES))
                    push = parser.feed(data[:_SLICE_BYTES])
                    await asyncio.sleep(0)
                if not push.commands and (
                    parser.length < len(parser.received) or await body.read()
                ):
                    raise BadMessage("goes on after an empty list of commands")
            except BadMessage as error:
                raise blocked("strict-git", f"The push {error}.", 400) from None
            body.unread(bytes(parser.received))
            policy = self._sandbox.policy
            check = partial(self._check, policy, push)
            with self._sandbox.enforcing(check, self._exchange.record):
                refusals = []
                for number, command in enumerate(push.commands, 1):
                    refusals.append(self._judge(policy, push, command))
                    if not number % _SLICE_COMMANDS:
                        await asyncio.sleep(0)
                if any(refusals):
                    await self._reject(guest, push, refusals)
                    return
                for command in push.commands:
                    await self._sandbox.audit.allow(self._record(command))
                await forward(body)

    def _check(self, judged: EffectivePolicy, push: git.Push, policy: EffectivePolicy) -> None:
        if policy.rules == judged.rules:
            return
        if len(push.commands) > _SLICE_COMMANDS:
            raise denied("The push has too many refs to be judged again. Repeat it.")
        for command in push.commands:
            if refusal := self._judge(policy, push, command):
                raise refusal

    def _judge(
        self, policy: EffectivePolicy, push: git.Push, command: git.Command
    ) -> Refusal | None:
        host, port = self._exchange.host, self._exchange.session.port
        try:
            policy.push(host, port, self._repository, _ref(command))
        except Refusal as refusal:
            return refusal.with_traceback(None)
        if command.deletes:
            return denied("A git rule allows no deletion.")
        if push.has_options:
            # GitLab, for one, has an option that merges the branch.
            return denied("A git rule allows no push options (-o), as a server may act on them.")
        return None

    def _record(self, command: git.Command) -> AuditRecord:
        record = AuditRecord()
        record.CopyFrom(self._exchange.record)
        record.reason = f"Push {command.old}..{command.new} to {_ref(command)}"[:512]
        return record

    async def _reject(
        self, guest: GuestSide, push: git.Push, refusals: Sequence[Refusal | None]
    ) -> None:
        """Nothing is sent, since the pack also holds the commits of the refs that are refused."""
        for command, refusal in zip(push.commands, refusals, strict=True):
            if refusal:
                record = self._record(command)
                noted = denied(f"{record.reason}: {refusal.message}", refusal.rule)
                self._sandbox.audit.refuse(record, noted)
                await asyncio.sleep(0)
        if not git.takes_report(push):
            first = next(filter(None, refusals))
            first.recorded = True
            raise first
        # git reads no answer until it has sent its pack.
        with suppress(BadMessage):
            while await guest.read():
                pass
        kind = field(b"Content-Type", b"application/x-git-receive-pack-result")
        response = HttpResponse(200, b" OK", b"1.1", [kind, field(b"Caisson-Outcome", b"denied")])
        response.has_body = True
        guest.respond(response)
        reasons = (f"Caisson gateway: {each.message}" if each else _OTHER_REF for each in refusals)
        for piece in git.rejection(push, reasons):
            await guest.write(piece)
            await asyncio.sleep(0)
        await guest.finish([])


def _ref(command: git.Command) -> str:
    return command.ref.decode(errors="backslashreplace")


async def _lfs_batch(
    exchange: Exchange, repository: Segments, guest: GuestSide, forward: Forward
) -> None:
    """Git LFS asks at one URL both where to download and where to upload."""
    sandbox = exchange.session.sandbox
    async with reserved(sandbox):
        gathered = bytearray()
        try:
            body = _ReadAhead(guest, exchange.request)
            while data := await body.read():
                gathered += data
                if len(gathered) > _MAX_LFS_BATCH_BYTES:
                    raise BadMessage("is larger than 1 MiB")
        except BadMessage as error:
            raise blocked("strict-git", f"The LFS request {error}.", 400) from None
        downloads = _only_downloads(gathered)

        def check(policy: EffectivePolicy) -> None:
            if not downloads:
                policy.push(exchange.host, exchange.session.port, repository, None)

        check(sandbox.policy)
        body.unread(bytes(gathered))
        with sandbox.enforcing(check, exchange.record):
            await forward(body)


def _only_downloads(batch: bytearray) -> bool:
    """Servers differ on a key that is repeated, and some ignore its case."""
    try:
        pairs = json.loads(batch.decode(), object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return False
    if not isinstance(pairs, tuple):
        return False
    return [pair for pair in pairs if pair[0].casefold() == "operation"] == [
        ("operation", "download")
    ]
