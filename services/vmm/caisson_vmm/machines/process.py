"""The VMM process of one machine: requests to it, its limits, and why it ended."""

import asyncio
import logging
import math
import shutil
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1.machine_pb2 import MACHINE_STATE_STARTING
from caisson_proto.vmm.v1.storage_pb2 import MachineRecord
from caisson_vmm.drivers.base import MAX_STATE_BYTES, Driver, DriverError
from caisson_vmm.host.cgroups import create_cgroups, out_of_memory
from caisson_vmm.host.jail import Jail
from caisson_vmm.model import exit_reason
from caisson_vmm.model.errors import LaunchError, disk_full, waiting_for_store
from caisson_vmm.model.resources import limits_for
from caisson_vmm.serving.fetcher import Wait

log = logging.getLogger(__name__)
T = TypeVar("T")

_LAUNCH_FAILURES = (Reason.SANDBOX_LOST, Reason.GUEST_FAULT, Reason.INTERNAL)
_STORE_CHECK_SECONDS = 0.25


class VmmProcess:
    def __init__(
        self,
        jail: Jail,
        record: MachineRecord,
        driver: Driver,
        timeout: float,
        store_wait: Callable[[], Wait | None],
    ) -> None:
        """`store_wait` says whether the process is held up by a chunk that has not come."""
        self.store_wait = store_wait
        self.id = record.machine.sandbox_id
        self.record = record
        self.driver = driver
        self.jail = jail
        self.removed = False
        self._timeout = timeout
        self._killed = False
        self._began = time.monotonic()

    def limit(self) -> None:
        shape = self.record.spec.shape
        create_cgroups(self.jail.cgroups, limits_for(shape, self.driver.overhead_mib))

    def kill(self, reason: str) -> None:
        """Ends the VM on purpose, and keeps its files."""
        self._killed = True
        self.record.lost_reason = self.record.lost_reason or reason
        self.jail.kill()

    def require_store(self) -> None:
        if wait := self.store_wait():
            raise waiting_for_store(self.id, wait.cause)

    def lost_error(self) -> CaissonError:
        return CaissonError(
            Reason.SANDBOX_LOST,
            f"Sandbox {self.id} is lost: {self.lost_reason()}. Boot what is left of its disk with "
            f"`caisson resume --cold {self.id}`, roll it back, or delete it.",
        )

    def lost_reason(self) -> str:
        if not self.record.lost_reason:
            self.record.lost_reason = (
                "its VM passed its memory limit on the host"
                if out_of_memory(self.jail.cgroups)
                else exit_reason.why_ended(self.jail.read_log())
            )
        return self.record.lost_reason

    @contextmanager
    def launch_errors(self) -> Iterator[None]:
        """Raises LaunchError if the block fails because the VM did not come up."""
        try:
            yield
        except CaissonError as error:
            if self._killed or error.reason not in _LAUNCH_FAILURES:
                raise
            self.require_store()
            if self.jail.ended.is_set():
                raise LaunchError(Reason.INTERNAL, self.lost_reason()) from None
            cause = error.message.partition(". ")[0] + exit_reason.quoted(self.jail.read_log())
            raise LaunchError(error.reason, cause[0].lower() + cause[1:]) from None

    async def request(self, work: Coroutine[Any, Any, T], more_seconds: float = 0) -> T:
        try:
            return await self.until_exit(work, self._timeout + more_seconds)
        except DriverError as error:
            # A VMM's sockets close a moment before its exit shows.
            with suppress(TimeoutError):
                await asyncio.wait_for(self.jail.ended.wait(), 0.5)
            console = self.jail.read_log()
            log.error("VMM failed", extra={"sandbox": self.id, "error": error, "console": console})
            if self.jail.ended.is_set():
                raise self.lost_error() from None
            if shutil.disk_usage(self.jail.folder).free < MAX_STATE_BYTES or "os error 28" in str(
                error
            ):
                raise disk_full(f"save sandbox {self.id}") from None
            raise CaissonError(
                Reason.INTERNAL, f"The VMM of {self.id} failed: {error}. See the vmm's log."
            ) from None

    async def until_exit(self, work: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        """Awaits work, unless the VM ends first.

        A VMM that waits for the store will still do what it was asked, so that time does not count.
        """
        task, ended = asyncio.create_task(work), asyncio.create_task(self.jail.ended.wait())
        try:
            limit, since = timeout or math.inf, time.monotonic()
            while (left := since + limit - time.monotonic()) > 0:
                seconds = min(left, _STORE_CHECK_SECONDS)
                await asyncio.wait([task, ended], timeout=seconds, return_when="FIRST_COMPLETED")
                if task.done():
                    return task.result()
                if ended.done():
                    raise self.lost_error()
                if wait := self.store_wait():
                    starting = self.record.state == MACHINE_STATE_STARTING
                    # The store may have been mended since an earlier start's request failed.
                    if starting and wait.failure and wait.tried_at > self._began:
                        raise wait.failure
                    since = time.monotonic()
            raise DriverError(f"no answer in {limit:.0f} s")
        finally:
            ended.cancel()
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)
