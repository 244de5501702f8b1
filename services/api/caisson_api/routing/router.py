"""Authorizes the current caller's call, and makes it on the service that answers it.

There is one method for each kind of RPC. The type of the request says which RPC it is.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from caisson_api.auth.recheck import current_recheck
from caisson_api.clients.channels import stub_method
from caisson_api.model.permissions import authorize
from caisson_api.model.rpcs import RPC_OF, Rpc
from caisson_api.routing.locations import Locations
from caisson_api.routing.reattach import follows_command, reattaching
from caisson_api.routing.replay import Replay
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.observability.instrument import outcome_of
from caisson_lib.observability.tracing import annotate
from caisson_lib.rpc.caller import current_caller
from caisson_lib.rpc.dial import opened
from caisson_lib.rpc.validation import validate

log = logging.getLogger(__name__)

# A create may wait for a template's build. A client that gives up sooner cancels the call.
DEADLINE = 3600.0
# Before each new search for a sandbox that was not where the scheduler said.
_PAUSES = (0, 0.05, 0.2, 0.5, 1, 2, 4)
# Caches are not told of these, or such calls would be a free way to keep invalidating them.
_CHANGED_NOTHING = (Reason.NOT_FOUND, Reason.PERMISSION_DENIED, Reason.INVALID_ARGUMENT)


@dataclass(frozen=True)
class Router:
    # To the scheduler and the vault, by name.
    channels: Mapping[str, grpc.aio.Channel]
    locations: Locations
    require_scope: Callable[[Message], Awaitable[None]]
    # For the RPCs that the api answers itself.
    handlers: Mapping[type[Message], Callable[[Any], Awaitable[Message]]]
    # Each is given a unary call's request and its response or None, to invalidate a cache.
    observers: Mapping[type[Message], Callable[[Any, Any], None]]

    async def unary(self, request: Message) -> Any:
        validate(request)
        rpc, pauses = RPC_OF[type(request)], iter(_PAUSES)
        with _logged(rpc, request):
            while True:
                method, response = await self._method(rpc, request), None
                observer = self.observers.get(rpc.request)
                try:
                    response = await method(request)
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

    def server_stream(self, request: Any, reattach: bool = False) -> AsyncGenerator[Any, None]:
        """With `reattach`, a command is followed through a suspend. On E2B it is not."""
        validate(request)
        if reattach and follows_command(request):
            return reattaching(request, self.server_stream)
        return self._responses(request, lambda: request)

    async def client_stream(self, requests: AsyncIterator[Any]) -> Any:
        if (first := await anext(requests, None)) is None:
            raise CaissonError(Reason.INVALID_ARGUMENT, "The upload had no message.")
        replay = Replay(first, current_recheck().before_each(requests))
        rpc, pauses = RPC_OF[type(first)], iter(_PAUSES)
        with _logged(rpc, first):
            while True:
                method = await self._method(rpc, first)
                try:
                    return await method(replay)
                except CaissonError as error:
                    await self._relocate(rpc, first, error, pauses if replay.whole else iter(()))

    async def bidi(self, requests: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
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

        async with aclosing(self._responses(first, sent)) as responses:
            async for response in responses:
                answered.set()
                yield response

    async def _responses(self, request: Any, sent: Callable[[], Any]) -> AsyncGenerator[Any, None]:
        rpc, pauses, recheck = RPC_OF[type(request)], iter(_PAUSES), current_recheck()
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
                    await self._relocate(rpc, request, error, iter(()) if begun else pauses)

    async def _method(self, rpc: Rpc, request: Any) -> Callable[[Any], Any]:
        # A request's body may come long after its key was checked.
        await current_recheck()()
        authorize(current_caller(), rpc, request)
        if handler := self.handlers.get(rpc.request):
            return handler
        if rpc.backend == "vmm":
            channel = await self.locations.worker_of(request.sandbox_id)
        else:
            await self.require_scope(request)
            channel = self.channels[rpc.backend]
        method = stub_method(channel, rpc)
        is_stream = rpc.method.client_streaming or rpc.method.server_streaming
        deadline = DEADLINE + getattr(request, "wait_seconds", 0)
        return method if is_stream else partial(method, timeout=deadline)

    async def _relocate(
        self, rpc: Rpc, request: Any, error: CaissonError, pauses: Iterator[float]
    ) -> None:
        """Returns if the call should be made again, and raises its error if no pause is left."""
        if rpc.backend != "vmm" or error.reason not in (Reason.NOT_RESIDENT, Reason.SANDBOX_LOST):
            raise error
        self.locations.forget(request.sandbox_id)
        # A lost VM may have begun the call. The next one asks the scheduler, and awaits a recovery.
        if error.reason == Reason.SANDBOX_LOST or (pause := next(pauses, None)) is None:
            raise error
        await asyncio.sleep(pause)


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
