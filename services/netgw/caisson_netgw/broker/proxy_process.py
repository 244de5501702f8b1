"""One proxy, as the broker sees it: a process that a guest may have taken over."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Awaitable
from contextlib import ExitStack, suppress
from typing import TypeVar

from prometheus_client import Counter

from caisson_lib.base.descriptors import readable
from caisson_lib.base.tasks import concurrently
from caisson_netgw.broker.fork_client import ForkClient
from caisson_netgw.broker.proxy_log import copy_log
from caisson_netgw.link.calls import Link
from caisson_proto.netgw.v1.proxy_pb2_grpc import ProxyServiceStub

log = logging.getLogger(__name__)
T = TypeVar("T")

_ANSWER_SECONDS = 20
_FAILURES = Counter("caisson_gateway_proxy_failures", "Proxies that died, hung or did not start.")


class ProxyProcess:
    """It takes calls at once, and they wait until it runs."""

    def __init__(self, tenant: str | None) -> None:
        # None if it is shared with nothing.
        self.tenant = tenant
        ours, self._theirs = socket.socketpair()
        self.link = Link(ours, trusts_peer=False)
        self.stub = ProxyServiceStub(self.link.channel)
        self._dismissed = False

    def dismiss(self) -> None:
        self._dismissed = True
        self.link.close()

    def order(self, call: Awaitable[T]) -> "asyncio.Future[T | None]":
        """Ends the proxy unless it carries the call out, so that no old policy stays in force."""
        loop = asyncio.get_running_loop()
        result: asyncio.Future[T | None] = loop.create_future()
        timer = loop.call_later(_ANSWER_SECONDS, self.link.close)

        def settle(answer: asyncio.Future[T]) -> None:
            timer.cancel()
            if failed := answer.exception():
                self.link.close()
            if not result.done():
                result.set_result(None if failed else answer.result())

        asyncio.ensure_future(call).add_done_callback(settle)
        return result

    async def run(self, forks: ForkClient) -> None:
        """Returns once the process has ended, and so has let go of every socket."""
        with ExitStack() as stack:
            stack.callback(self.link.close)
            try:
                with self._theirs:
                    lines, log_end = os.pipe()
                    stack.callback(os.close, lines)
                    try:
                        pid, pidfd = await forks.fork([self._theirs.fileno(), log_end])
                    finally:
                        os.close(log_end)
            except OSError as error:
                _FAILURES.inc()
                log.error("cannot start a proxy", extra={"error": str(error)})
                return
            stack.callback(os.close, pidfd)
            log.debug("proxy started", extra={"proxy": pid, "tenant": self.tenant})
            async with concurrently(self._kill_once_closed(pidfd)):
                await copy_log(lines, pid)
                self.link.close()
                await readable(pidfd)
            if not self._dismissed:
                _FAILURES.inc()
                log.warning("a proxy died or hung", extra={"proxy": pid, "tenant": self.tenant})

    async def _kill_once_closed(self, pidfd: int) -> None:
        try:
            await self.link.closed.wait()
        finally:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
