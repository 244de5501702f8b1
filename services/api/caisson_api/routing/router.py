"""Admits a public call and relays it to the service that answers it.

A front end calls `admit`, validates the request, and then calls `call`, `stream`, `upload`
or `converse`.
One that translates calls `admit_key` or `admit_holder`, and then `ask` or `follow`.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any

from google.protobuf.message import Message

from caisson_api.auth.api_keys import Keys, presented_key, require_rights
from caisson_api.auth.rate_limits import Rates
from caisson_api.auth.recheck import Recheck, current_recheck
from caisson_api.auth.scopes import require_scope
from caisson_api.auth.signed_urls import Signers
from caisson_api.auth.tokens import Tokens
from caisson_api.clients.backends import Backends
from caisson_api.model.contract import RPC_OF, Rpc
from caisson_api.routing.build_uploads import store_upload
from caisson_api.routing.locations import Locations
from caisson_api.routing.reattach import follows_command, reattaching
from caisson_api.routing.replay import Replay
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.observability.instrument import outcome_of
from caisson_lib.observability.tracing import annotate
from caisson_lib.rpc.caller import CALLER, current_caller
from caisson_lib.rpc.dial import opened
from caisson_lib.rpc.validation import validate
from caisson_proto.api.v1.build_pb2 import WriteUploadRequest
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.key_pb2 import RevokeKeyRequest
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN, ROLE_USE
from caisson_proto.api.v1.scope_pb2 import DeleteScopeRequest, SetScopeRequest
from caisson_proto.scheduler.v1.fleet_pb2 import LocateUploadRequest

log = logging.getLogger(__name__)

# A create may wait for a template's build. A client that gives up sooner cancels the call.
DEADLINE = 3600.0
# Before each new search for a sandbox that was not where the scheduler said.
_PAUSES = (0, 0.05, 0.2, 0.5, 1, 2, 4)
# The role from which a call counts against no rate. A rate that is used up must neither keep an
# admin from revoking a leaked key, nor end the sandboxes of clients that are alive.
_FREE_FROM = {"ListKeys": ROLE_ADMIN, "RevokeKey": ROLE_ADMIN, "RenewLease": ROLE_USE}
# Caches are not told of these, or such calls would be a free way to keep invalidating them.
_CHANGED_NOTHING = (Reason.NOT_FOUND, Reason.PERMISSION_DENIED, Reason.INVALID_ARGUMENT)


class Relay:
    def __init__(self, backends: Backends) -> None:
        self.backends = backends
        self._keys = Keys(backends)
        self._locations = Locations(backends)
        self._answered_here: dict[Rpc, Callable[[Any], Awaitable[Message]]] = {}
        self._observers: dict[type[Message], Callable[[Any, Any], None]] = {
            RevokeKeyRequest: self._keys.after_revoke,
            SetScopeRequest: self._keys.after_scope_change,
            DeleteScopeRequest: self._keys.after_scope_change,
        }
        self._rates = Rates(backends)
        self.tokens = Tokens(backends)
        self.signers = Signers(backends, self.tokens)

    def answer_here(
        self, request: type[Message], answer: Callable[[Any], Awaitable[Message]]
    ) -> None:
        """For a unary RPC that no other service has a part in."""
        self._answered_here[RPC_OF[request]] = answer

    def observe(self, request: type[Message], observer: Callable[[Any, Any], None]) -> None:
        """For a cache. It is given each such unary call's request, and its response or None."""
        self._observers[request] = observer

    async def admit(self, rpc: Rpc, headers: Mapping[str, str]) -> Caller:
        """Checks the key and its role, and makes its caller the current one."""
        try:
            # Only work in sandboxes may rest on an old answer. Other calls wait for the vault.
            allow_stale = rpc.backend == "api" or _is_inside(rpc)
            caller = await self.admit_key(headers, _FREE_FROM.get(rpc.method.name), allow_stale)
            require_rights(caller, rpc)
        except CaissonError as error:
            log.info("refused", extra={"method": rpc.method.name, "outcome": outcome_of(error)})
            raise
        return caller

    async def admit_key(
        self, headers: Mapping[str, str], free_from: int | None = None, allow_stale: bool = False
    ) -> Caller:
        """Makes the key's caller the current one. Its role is checked at each call."""
        key = presented_key(headers)
        caller = await self._keys.caller(key, allow_stale)
        CALLER.set(caller)
        Recheck.begin(partial(self._keys.confirm, caller.key_id, partial(self._keys.caller, key)))
        if free_from is None or caller.role < free_from:
            await self._rates.spend(caller)
        return caller

    async def admit_holder(self, key_id: str, sandbox_id: str = "", counted: bool = True) -> None:
        """For the bearer of a genuine token. One of a sandbox may work in that sandbox alone."""
        holder = await self._keys.holder(key_id)
        CALLER.set(Caller(key_id=key_id, scope=holder.scope, role=ROLE_USE, sandbox_id=sandbox_id))
        Recheck.begin(partial(self._keys.confirm, key_id, partial(self._keys.holder, key_id)))
        if counted:
            await self._rates.spend(holder)

    def admit_visitor(self, sandbox_id: str) -> None:
        """For a request to a port, which needs no credential if the port is public."""
        CALLER.set(Caller(key_id="visitor", role=ROLE_USE, sandbox_id=sandbox_id))
        Recheck.begin()

    async def ask(self, request: Message) -> Any:
        """Validates and makes the unary call that takes this request."""
        validate(request)
        return await self.call(RPC_OF[type(request)], request)

    def follow(self, request: Message) -> AsyncGenerator[Any, None]:
        """Validates and opens the server stream that takes this request."""
        validate(request)
        return self._open(request)

    async def call(self, rpc: Rpc, request: Any) -> Any:
        pauses = iter(_PAUSES)
        with _logged(rpc, request):
            if answer := self._answered_here.get(rpc):
                await _permit(current_caller(), rpc, request)
                return await answer(request)
            while True:
                method, response = await self._method(rpc, request), None
                observer = self._observers.get(rpc.request)
                try:
                    response = await method(request, timeout=DEADLINE)
                    if rpc.backend == "vmm":
                        # It may hold output, after a long wait.
                        await current_recheck()()
                    return response
                except CaissonError as error:
                    if error.reason in _CHANGED_NOTHING:
                        observer = None
                    await self._relocate(rpc, request, error, pauses)
                finally:
                    if observer:
                        observer(request, response)

    def stream(self, rpc: Rpc, request: Any) -> AsyncGenerator[Any, None]:
        """A command is followed through a suspend. By `follow` it is not, as on E2B."""
        if follows_command(request):
            return reattaching(request, self._open)
        return self._responses(rpc, request, lambda: request)

    def _open(self, request: Any) -> AsyncGenerator[Any, None]:
        return self._responses(RPC_OF[type(request)], request, lambda: request)

    async def converse(self, rpc: Rpc, requests: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
        """Only the first request is sent until there is a response, so that it can be repeated."""
        if (first := await anext(requests, None)) is None:
            raise CaissonError(Reason.INVALID_ARGUMENT, "The call had no message.")
        answered, recheck = asyncio.Event(), current_recheck()

        async def sent() -> AsyncIterator[Any]:
            yield first
            await answered.wait()
            async for request in requests:
                await recheck()
                yield request

        async with aclosing(self._responses(rpc, first, sent)) as responses:
            async for response in responses:
                answered.set()
                yield response

    async def _responses(
        self, rpc: Rpc, request: Any, sent: Callable[[], Any]
    ) -> AsyncGenerator[Any, None]:
        pauses, recheck = iter(_PAUSES), current_recheck()
        with _logged(rpc, request):
            while True:
                method = await self._method(rpc, request)
                begun = False
                try:
                    async with opened(method(sent())) as responses:
                        async for response in responses:
                            begun = True
                            await recheck()
                            yield response
                    return
                except CaissonError as error:
                    await self._relocate(rpc, request, error, pauses, repeatable=not begun)

    async def upload(self, rpc: Rpc, requests: AsyncIterator[Any]) -> Any:
        first = await anext(requests, None)
        if first is None:
            raise CaissonError(Reason.INVALID_ARGUMENT, "The upload had no message.")
        replay = Replay(first, current_recheck().before_each(requests))
        pauses = iter(_PAUSES)
        with _logged(rpc, first):
            if isinstance(first, WriteUploadRequest):
                await _permit(current_caller(), rpc, first)
                locate = LocateUploadRequest(template=first.template)
                where = await self.backends.fleet.LocateUpload(locate, timeout=DEADLINE)
                return await store_upload(self.backends.workers.to, where, replay)
            while True:
                method = await self._method(rpc, first)
                try:
                    return await method(replay)
                except CaissonError as error:
                    await self._relocate(rpc, first, error, pauses, repeatable=replay.whole)

    async def _method(self, rpc: Rpc, request: Any) -> Callable[..., Any]:
        await _permit(current_caller(), rpc, request)
        if rpc.backend != "vmm":
            await require_scope(self.backends, request)
            return self.backends.method(rpc)
        address = await self._locations.address(request.sandbox_id)
        if await self.backends.should_locate_anew(address):
            address = await self._locations.checked(request.sandbox_id)
        return self.backends.method(rpc, address)

    async def _relocate(
        self,
        rpc: Rpc,
        request: Any,
        error: CaissonError,
        pauses: Iterator[float],
        repeatable: bool = True,
    ) -> None:
        """Returns if the call should be made again, and otherwise raises its error."""
        if rpc.backend != "vmm" or error.reason != Reason.NOT_RESIDENT:
            raise error
        self._locations.forget(request.sandbox_id)
        if not repeatable or (pause := next(pauses, None)) is None:
            raise error
        await asyncio.sleep(pause)


def _is_inside(rpc: Rpc) -> bool:
    """Whether it is work in one sandbox, or the reading of its record that comes first."""
    return rpc.backend == "vmm" or rpc.method.name == "GetSandbox"


async def _permit(caller: Caller, rpc: Rpc, request: Any) -> None:
    # A request's body may come long after its key was checked.
    await current_recheck()()
    require_rights(caller, rpc)
    if caller.sandbox_id and not (_is_inside(rpc) and request.sandbox_id == caller.sandbox_id):
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            "A sandbox's token works only inside that sandbox. This call needs an API key.",
        )


@contextmanager
def _logged(rpc: Rpc, request: Any) -> Iterator[None]:
    """One line for each call. Requests hold users' data, so only the sandbox is named."""
    started = time.monotonic()
    fields: dict[str, object] = {"method": rpc.method.name, "key_id": current_caller().key_id}
    if sandbox_id := getattr(request, "sandbox_id", ""):
        fields["sandbox_id"] = sandbox_id[:64]
    annotate("key_id", current_caller().key_id)
    outcome = "abandoned"
    try:
        yield
        outcome = "ok"
    except CaissonError as error:
        outcome = outcome_of(error)
        raise
    finally:
        milliseconds = round((time.monotonic() - started) * 1000, 1)
        log.info("call", extra={**fields, "outcome": outcome, "milliseconds": milliseconds})
