# Generated from _async/transport.py by tools/sync_sdk.py. Do not edit.
"""Sends calls over kept-alive connections, and repeats those that are safe to repeat."""

import functools
import importlib
import secrets
import socket
import ssl
import time
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, TypeVar

import httpx
from google.protobuf.message import Message

from caisson import errors
from caisson._connection import tls
from caisson._connection.endpoint import Endpoint
from caisson._model import rest
from caisson._model.rest import Reply
from caisson._model.retry import CutShortError, NotSentError, Retry
from caisson._sync import runtime

T = TypeVar("T")

_MAX_RESTARTS = 3
_MAX_PAGE = 1000
_CONNECT_SECONDS = 30.0
# The server speaks every 10 seconds on an event stream, and keeps idle connections for 75.
_SILENCE_SECONDS = 120.0
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=128, keepalive_expiry=60)

# Libraries import these on first use, which would otherwise be in the middle of the first create.
for _module in ("httpcore", "encodings.idna", "_strptime", *runtime.LATE_IMPORTS):
    with suppress(ImportError):
        importlib.import_module(_module)


class Transport:
    def __init__(self, endpoint: Endpoint, *, timeout: float | None, retry_for: float) -> None:
        self.endpoint = endpoint
        self._timeout = timeout
        self._retry_for = retry_for
        self._contacted = False
        self._pools: dict[Hashable, tuple[httpx.Client, Generator[Any, None]]] = {}

    def with_timeout(self, seconds: float) -> "Transport":
        """A transport on the same connections that gives up sooner, for cleaning up."""
        other = Transport(self.endpoint, timeout=seconds, retry_for=0)
        other._pools = self._pools
        return other

    def close(self) -> None:
        if pool := self._pools.get(runtime.connection_owner()):
            pool[1].close()

    def call(
        self,
        request: Message,
        reply_type: type[Reply],
        *,
        repeatable: bool | None = None,
        body: Callable[[], Iterable[bytes]] | None = None,
        no_timeout: bool = False,
        more_time: float = 0,
    ) -> Reply:
        """Makes one call. `body` gives a raw body afresh for each attempt."""
        retry = self.retry(request, repeatable)
        timeout = None if no_timeout or not self._timeout else self._timeout + more_time
        while True:
            try:
                with self._exchange(request, timeout, body() if body else None) as response:
                    return rest.decode(response.read(), reply_type)
            except errors.NotFoundError:
                if retry.may_have_run and rest.route_of(request).method == "DELETE":
                    return reply_type()
                raise
            except errors.RateLimitedError as error:
                # Some of a body that can be read only once has been sent.
                if body and repeatable is False:
                    raise
                self.back_off(retry, error)
            except errors.UnavailableError as error:
                self.back_off(retry, error)

    def pages(self, request: Any, reply_type: type[Reply]) -> Generator[Reply, None]:
        while True:
            page: Any = self.call(request, reply_type)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def collect(self, request: Any, reply_type: type[Reply], limit: int | None = None) -> list[Any]:
        """What every page has in its one repeated field, or the first `limit` of those."""
        if limit is not None and limit < 1:
            raise errors.InvalidArgumentError(f"limit must be above zero, not {limit}.")
        request.page_size = min(limit or _MAX_PAGE, _MAX_PAGE)
        (field,) = (each.name for each in reply_type.DESCRIPTOR.fields if each.is_repeated)
        items: list[Any] = []
        with closing(self.pages(request, reply_type)) as pages:
            for page in pages:
                items += getattr(page, field)
                if limit and len(items) >= limit:
                    break
        return items[:limit]

    def stream(
        self,
        request: Message,
        reply_type: type[Reply],
        *,
        resumable: bool = False,
        deadline: float | None = None,
    ) -> Generator[Reply, None]:
        """Yields a server stream's messages, until `deadline` on the monotonic clock.

        A `resumable` stream that is cut is asked for again with `request` as it is by then, so
        the caller keeps its position there. Any other is repeated only before its first message.
        """
        retry = self.retry(request, resumable or None)
        delivered = False
        while True:
            opened = time.monotonic()
            silence = _SILENCE_SECONDS
            if deadline is not None:
                silence = min(silence, max(deadline - opened, 0.001))
            try:
                with ExitStack() as stack:
                    response = stack.enter_context(self._exchange(request, silence))
                    if deadline is not None:
                        cut = functools.partial(_cut, response)
                        stack.callback(runtime.call_later(deadline - time.monotonic(), cut))
                    parser, ended = rest.EventParser(), False
                    # Read on past the last event, or the connection could not be used again.
                    for chunk in response.iter_bytes():
                        for name, data in parser.feed(chunk):
                            if name == b"error":
                                raise _error_of(response, data)
                            if name == b"end":
                                ended = True
                            elif name in (b"", b"message"):
                                delivered = True
                                retry.progressed()
                                yield rest.decode(data, reply_type)
                if ended:
                    return
                raise errors.UnavailableError(f"A stream from {self.endpoint.url} was cut short.")
            except errors.RateLimitedError as error:
                if deadline is not None and time.monotonic() + error.retry_after >= deadline:
                    raise
                self.back_off(retry, error)
            except (errors.UnavailableError, errors.DeadlineExceededError) as error:
                if deadline is not None and time.monotonic() >= deadline:
                    raise errors.DeadlineExceededError("The wait ran out of time.") from None
                if delivered and not resumable:
                    raise CutShortError(*error.args) from error
                if resumable and isinstance(error.__cause__, httpx.TimeoutException):
                    continue
                if resumable and time.monotonic() - opened > _SILENCE_SECONDS:
                    retry.progressed()
                self.back_off(retry, error)

    def download(self, request: Message) -> Generator[bytes, None]:
        """Yields a raw body. It is asked for again only before its first byte."""
        retry = self.retry(request)
        delivered = False
        while True:
            try:
                with self._exchange(request, self._timeout) as response:
                    for chunk in response.iter_bytes():
                        delivered = True
                        yield chunk
                return
            except (errors.UnavailableError, errors.RateLimitedError) as error:
                if delivered:
                    raise CutShortError(*error.args) from error
                self.back_off(retry, error)

    def repeat(self, attempt: Callable[[], runtime.Outcome[T]]) -> T:
        """Runs a read again from its start, when its stream is cut part of the way through."""
        for _ in range(_MAX_RESTARTS):
            with suppress(CutShortError):
                return attempt()
        return attempt()

    def retry(self, request: Any, repeatable: bool | None = None) -> Retry:
        """Begins a call's attempts, and gives it an idempotency key if it takes one."""
        keyed = "idempotency_key" in request.DESCRIPTOR.fields_by_name
        if keyed and not request.idempotency_key:
            request.idempotency_key = secrets.token_hex(16)
        if repeatable is None:
            repeatable = keyed or rest.route_of(request).method in ("GET", "PUT", "DELETE")
        return Retry(self._retry_for, repeatable=repeatable)

    def back_off(self, retry: Retry, error: errors.CaissonError) -> None:
        """Waits until the next attempt is due, or raises `error` if there is to be none."""
        delay = retry.delay(error, time.monotonic(), contacted=self._contacted)
        if delay is None:
            raise error
        runtime.sleep(delay)

    @contextmanager
    def _exchange(
        self, request: Message, timeout: float | None, body: Iterable[bytes] | None = None
    ) -> Generator[httpx.Response, None]:
        call, url = rest.encode(request), self.endpoint.url
        media_type = "application/json" if body is None else "application/octet-stream"
        pool = self._pool()
        try:
            with pool.stream(
                call.method,
                url + call.target,
                content=call.body if body is None else body,
                headers={"Content-Type": media_type},
                timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
                extensions=tls.extensions(self.endpoint),
            ) as response:
                self._contacted = True
                runtime.make_safe_to_abandon(response)
                if response.status_code != 200:
                    raise _error_of(response, response.read())
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise NotSentError(self.endpoint.unreachable(error)) from None
        except httpx.TimeoutException as error:
            raise errors.DeadlineExceededError(
                f"Caisson at {url} said nothing for {timeout:g} seconds."
            ) from error
        except (httpx.TransportError, ssl.SSLError) as error:
            if not (self._contacted or self.endpoint.has_tls):
                hint = "If it speaks TLS, CAISSON_URL must begin with https://. Otherwise try"
            else:
                hint = "Try"
            raise errors.UnavailableError(
                f"The connection to Caisson at {url} broke. {hint} again; "
                "if it lasts, run `caisson doctor` on the server."
            ) from error
        except httpx.InvalidURL as error:
            raise errors.InvalidArgumentError(f"The call does not fit a URL: {error}") from None

    def _pool(self) -> httpx.Client:
        owner = runtime.connection_owner()
        if owner not in self._pools:
            owned = self._owned_pool(owner)
            self._pools[owner] = (next(owned), owned)
        return self._pools[owner][0]

    def _owned_pool(self, owner: Hashable) -> Generator[httpx.Client, None]:
        # Python closes a generator when its event loop or its last reference goes, so the
        # connections of a client that nobody closes are still released.
        pool = httpx.Client(
            headers={
                "Authorization": f"Bearer {self.endpoint.api_key}",
                "Accept-Encoding": "identity",
                "User-Agent": "caisson-python",
            },
            verify=tls.tls_context(self.endpoint),
            # A proxy named in the environment has no business seeing a local key.
            trust_env=not self.endpoint.is_local,
            limits=_LIMITS,
        )
        try:
            yield pool
        finally:
            if owner in self._pools and self._pools[owner][0] is pool:
                del self._pools[owner]
            pool.close()


class Resource:
    """A group of calls, such as `client.volumes`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport


class SandboxResource:
    """A group of calls on one sandbox, such as `box.files`."""

    def __init__(self, transport: Transport, sandbox_id: str) -> None:
        self._transport = transport
        self._id = sandbox_id


def _error_of(response: httpx.Response, body: bytes) -> errors.CaissonError:
    return rest.decode_error(response.status_code, body, response.headers.get("X-Trace-Id", ""))


def _cut(response: httpx.Response) -> None:
    """Wakes whoever is waiting to read this response."""
    if not response.is_closed:
        with suppress(OSError):
            connection = response.extensions["network_stream"].get_extra_info("socket")
            if isinstance(connection, ssl.SSLSocket):
                # Its own method stops decrypting, and the reader would get what is left as it came.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
            else:
                connection.shutdown(socket.SHUT_RDWR)
