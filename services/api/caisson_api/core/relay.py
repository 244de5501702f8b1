"""Admits a public call and relays it to the service that answers it.

A front end calls `admit`, validates the request, and then calls `call`, `stream`, `upload`
or `converse`.
One that translates calls `admit_key` or `admit_sandbox`, and then `ask` or `follow`.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from typing import Any

from google.protobuf.message import Message

from caisson_api.core.backends import Backends
from caisson_api.core.contract import RPC_OF, Rpc
from caisson_api.core.keys import Keys, presented_key, require_role
from caisson_api.core.locations import Locations
from caisson_api.core.replay import Replay
from caisson_api.core.signers import Signers
from caisson_api.core.tokens import Tokens
from caisson_lib.caller import CALLER, current_caller
from caisson_lib.dial import opened
from caisson_lib.errors import CaissonError, Reason
from caisson_lib.validation import validate
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.error_pb2 import ErrorReason
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN, ROLE_USE

log = logging.getLogger(__name__)

# A create may wait for a template's build. A client that gives up sooner cancels the call.
DEADLINE = 3600.0
# Before each new search for a sandbox that was not where the scheduler said.
_PAUSES = (0, 0.05, 0.2, 0.5, 1, 2, 4)
# How long a stream delivers messages before its key is checked again.
RECHECK_SECONDS = 5.0
_KEY: ContextVar[str] = ContextVar("key", default="")


class Relay:
    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._keys = Keys(backends.authentication)
        self._locations = Locations(backends.fleet)
        self._answered_here: dict[Rpc, Callable[[Any], Awaitable[Message]]] = {}
        self.tokens = Tokens(backends.authentication)
        self.signers = Signers(backends.fleet, self.tokens)

    def answer_here(
        self, request: type[Message], answer: Callable[[Any], Awaitable[Message]]
    ) -> None:
        """For a unary RPC that no other service has a part in."""
        self._answered_here[RPC_OF[request]] = answer

    async def admit(self, rpc: Rpc, headers: Mapping[str, str]) -> Caller:
        """Checks the key and its role, and makes its caller the current one."""
        try:
            caller = await self.admit_key(headers)
            require_role(caller, rpc.route.role)
        except CaissonError as error:
            log.info("refused", extra={"method": rpc.method.name, "outcome": _outcome(error)})
            raise
        return caller

    async def admit_key(self, headers: Mapping[str, str]) -> Caller:
        """Makes the key's caller the current one. Its role is checked at each call."""
        key = presented_key(headers)
        caller = await self._keys.caller(key)
        CALLER.set(caller)
        _KEY.set(key)
        return caller

    def admit_sandbox(self, sandbox_id: str) -> None:
        """For the bearer of a token or signature, who may then work in that sandbox alone."""
        CALLER.set(Caller(key_id="token", role=ROLE_USE, sandbox_id=sandbox_id))
        _KEY.set("")

    def admit_self(self) -> None:
        """For the api's own calls, once it has checked a volume's or upload's token."""
        CALLER.set(Caller(key_id="token", role=ROLE_USE))
        _KEY.set("")

    async def ask(self, request: Message) -> Any:
        """Validates and makes the unary call that takes this request."""
        validate(request)
        return await self.call(RPC_OF[type(request)], request)

    def follow(self, request: Message) -> AsyncGenerator[Any, None]:
        """Validates and opens the server stream that takes this request."""
        validate(request)
        return self.stream(RPC_OF[type(request)], request)

    async def call(self, rpc: Rpc, request: Any) -> Any:
        pauses = iter(_PAUSES)
        with _logged(rpc, request):
            if answer := self._answered_here.get(rpc):
                _permit(current_caller(), rpc, request)
                return await answer(request)
            while True:
                method = await self._method(rpc, request)
                try:
                    return await method(request, timeout=DEADLINE)
                except CaissonError as error:
                    await self._relocate(rpc, request, error, pauses)
                finally:
                    # It may have revoked a key.
                    if rpc.route.role == ROLE_ADMIN:
                        self._keys.forget()

    def stream(self, rpc: Rpc, request: Any) -> AsyncGenerator[Any, None]:
        return self._responses(rpc, request, lambda: request)

    async def converse(self, rpc: Rpc, requests: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
        """Only the first request is sent until there is a response, so that it can be repeated."""
        if (first := await anext(requests, None)) is None:
            raise CaissonError(Reason.INVALID_ARGUMENT, "The call had no message.")
        answered, recheck = asyncio.Event(), self._rechecker()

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

    def _rechecker(self) -> Callable[[], Awaitable[None]]:
        """To call before each message of a stream. It raises once the caller's key has ended."""
        key, checked = _KEY.get(), time.monotonic()

        async def recheck() -> None:
            nonlocal checked
            if key and time.monotonic() - checked > RECHECK_SECONDS:
                await self._keys.confirm(key)
                checked = time.monotonic()

        return recheck

    async def _responses(
        self, rpc: Rpc, request: Any, sent: Callable[[], Any]
    ) -> AsyncGenerator[Any, None]:
        pauses, recheck = iter(_PAUSES), self._rechecker()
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
        replay = Replay(first, requests)
        pauses = iter(_PAUSES)
        with _logged(rpc, first):
            while True:
                method = await self._method(rpc, first)
                try:
                    return await method(replay)
                except CaissonError as error:
                    await self._relocate(rpc, first, error, pauses, repeatable=replay.whole)

    async def _method(self, rpc: Rpc, request: Any) -> Callable[..., Any]:
        _permit(current_caller(), rpc, request)
        address = await self._locations.address(request.sandbox_id) if rpc.backend == "vmm" else ""
        return await self._backends.method(rpc, address)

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


def _permit(caller: Caller, rpc: Rpc, request: Any) -> None:
    require_role(caller, rpc.route.role)
    inside = rpc.backend == "vmm" or rpc.method.name == "GetSandbox"
    if caller.sandbox_id and not (inside and request.sandbox_id == caller.sandbox_id):
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            "A sandbox's token works only inside that sandbox. This call needs an API key.",
        )


def _outcome(error: CaissonError) -> str:
    return ErrorReason.Name(error.reason).removeprefix("ERROR_REASON_").lower()


@contextmanager
def _logged(rpc: Rpc, request: Any) -> Iterator[None]:
    """One line for each call. Requests hold users' data, so only the sandbox is named."""
    started = time.monotonic()
    fields: dict[str, object] = {"method": rpc.method.name, "key_id": current_caller().key_id}
    if sandbox_id := getattr(request, "sandbox_id", ""):
        fields["sandbox_id"] = sandbox_id[:64]
    outcome = "abandoned"
    try:
        yield
        outcome = "ok"
    except CaissonError as error:
        outcome = _outcome(error)
        raise
    finally:
        milliseconds = round((time.monotonic() - started) * 1000, 1)
        log.info("call", extra={**fields, "outcome": outcome, "milliseconds": milliseconds})
