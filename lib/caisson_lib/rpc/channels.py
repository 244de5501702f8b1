"""The gRPC channel under a dialled one. It is replaced whenever the certificate is."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import grpc

from caisson_lib.base.tasks import Tasks
from caisson_lib.cluster.credentials import Credentials
from caisson_lib.rpc.serve import FLOW_CONTROL, KEEPALIVE

RECONNECT_SECONDS = 10.0
_OPTIONS: dict[str, Any] = dict(FLOW_CONTROL) | {
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 250,
    "grpc.enable_http_proxy": 0,
    # Retries buffer each stream's first megabytes, and no call here has a retry policy.
    "grpc.enable_retries": 0,
}
_REMOTE = dict(KEEPALIVE) | {
    "grpc.max_reconnect_backoff_ms": 1000,
    # So that a worker that is gone for good is not dialled for long.
    "grpc.client_idle_timeout_ms": 120_000,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    "grpc.service_config_disable_resolution": 1,
}
# Even with no policy, gRPC repeats a call that never reached a replica which was hanging up.
_REPLICATED = {"grpc.lb_policy_name": "round_robin", "grpc.enable_retries": 1}


@dataclass(frozen=True)
class ChannelTls:
    credentials: Callable[[], Credentials]
    # What the peer's certificate must name, whatever its address.
    host_name: str
    replicated: bool = False


class CountedChannel:
    """Entered for the length of each call, so that it is closed only when it carries none."""

    def __init__(self, channel: grpc.aio.Channel, credentials: Credentials | None) -> None:
        self.credentials = credentials
        self._channel = channel
        self._methods: dict[str, Any] = {}
        self._calls = 0
        self._idle = asyncio.Event()

    def __enter__(self) -> Self:
        self._calls += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._calls -= 1
        if not self._calls:
            self._idle.set()

    @property
    def in_use(self) -> bool:
        return self._calls > 0

    @property
    def is_connected(self) -> bool:
        return self._channel.get_state(try_to_connect=True) == grpc.ChannelConnectivity.READY

    async def wait_connected(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._channel.channel_ready()

    async def method(
        self, kind: str, path: str, codec: dict[str, Any], timeout: float | None
    ) -> Any:
        """Waits a little for a peer that is restarting."""
        if not self.is_connected:
            await self.wait_connected(min(timeout or RECONNECT_SECONDS, RECONNECT_SECONDS))
        if path not in self._methods:
            self._methods[path] = getattr(self._channel, kind)(path, **codec)
        return self._methods[path]

    async def drain(self) -> None:
        try:
            while self._calls:
                self._idle.clear()
                await self._idle.wait()
        finally:
            await self.close()

    async def close(self) -> None:
        await self._channel.close()


class RenewingChannel:
    """Opens a new channel when the certificate changes, and lets the old one drain."""

    def __init__(self, address: str, tls: ChannelTls | None, tasks: Tasks) -> None:
        self._address = address
        self._tls = tls
        self._tasks = tasks
        self._current: CountedChannel | None = None

    def current(self) -> CountedChannel:
        credentials = self._tls.credentials() if self._tls else None
        if self._current is None or self._current.credentials is not credentials:
            if self._current:
                self._tasks.spawn(self._current.drain())
            self._current = CountedChannel(self._open(credentials), credentials)
        return self._current

    @property
    def in_use(self) -> bool:
        """One that was replaced does not count, since it closes itself after its last call."""
        return self._current is not None and self._current.in_use

    async def close(self) -> None:
        if self._current:
            await self._current.close()

    def _open(self, held: Credentials | None) -> grpc.aio.Channel:
        if not (self._tls and held):
            return grpc.aio.insecure_channel(self._address, list(_OPTIONS.items()))
        options = _OPTIONS | _REMOTE | (_REPLICATED if self._tls.replicated else {})
        options["grpc.ssl_target_name_override"] = self._tls.host_name
        secured = grpc.ssl_channel_credentials(held.authority, held.key, held.certificate)
        return grpc.aio.secure_channel(self._address, secured, list(options.items()))
