"""Why this worker cannot start VMs, if it cannot. The heartbeat tells the scheduler.

A start can fail for its template's or snapshot's sake, so failures alone prove nothing. They lead
to a test start of the built-in template, and only a test that fails is a problem.
"""

import logging
import shutil
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.settings import Settings
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.netgw.v1.network_pb2 import ListNetworksRequest
from caisson_proto.vmm.v1.machine_pb2 import MachineRef, StartMachineRequest
from caisson_vmm.host import layout
from caisson_vmm.machines.manager import BASE_PREFIX, MachineManager
from caisson_vmm.machines.networks import Networks
from caisson_vmm.snapshots.bases import Bases
from caisson_vmm.snapshots.start import Starter

log = logging.getLogger(__name__)

_TEMPLATE = "base"
_TEST_VM = MachineRef(sandbox_id=BASE_PREFIX + "test-vm")
_FAILURES_BEFORE_TEST_VM = 2
_TEST_VM_PAUSE_SECONDS = 15
_NETGW_SECONDS = 4
_MAX_CAUSE_LENGTH = 400
# Any other reason is the request's, or has a check of its own.
_SUSPECT = (
    Reason.INTERNAL,
    Reason.DISK_FULL,
    Reason.SANDBOX_LOST,
    Reason.GUEST_FAULT,
    Reason.TEMPLATE_BUILD_FAILED,
)


async def start_test_vm(
    settings: Settings, bases: Bases, starter: Starter, machines: MachineManager
) -> None:
    """In the default shape, whose base is most likely there."""
    usual = settings.scheduler
    shape = Shape(
        cpus=usual.default_cpus,
        memory_mib=usual.default_memory_mib,
        disk_mib=usual.default_disk_mib,
    )
    async for _ in bases.prepare(_TEMPLATE, shape):
        pass
    await end_test_vm(machines)
    await starter.start(StartMachineRequest(machine=_TEST_VM, template=_TEMPLATE, shape=shape))
    await end_test_vm(machines)


async def end_test_vm(machines: MachineManager) -> None:
    """Also for one that the last vmm left: no scheduler sees it."""
    async with machines.lock(_TEST_VM.sandbox_id):
        if machine := machines.find(_TEST_VM.sandbox_id):
            await machines.destroy(machine)


@dataclass
class Health:
    settings: Settings
    networks: Networks
    test_vm: Callable[[], Awaitable[object]]
    _problems: dict[str, str] = field(default_factory=dict)
    _failures: int = 0
    _next_test: float = 0

    @property
    def problem(self) -> str:
        return " ".join(self._problems.values())

    @contextmanager
    def counting(self) -> Iterator[None]:
        """For work that starts a VM."""
        try:
            yield
        except Exception as error:
            self._failures += not isinstance(error, CaissonError) or error.reason in _SUSPECT
            raise

    def forget_failures(self) -> None:
        """Unless a test VM has failed. That stands until one passes, even if a resume works."""
        if "test-vm" not in self._problems:
            self._failures = 0

    async def check_netgw(self) -> None:
        ping = self.networks.ListNetworks(ListNetworksRequest(), timeout=_NETGW_SECONDS)
        await self._check("netgw", "Its netgw does not work", ping)

    async def check_disk(self) -> None:
        free_mib = shutil.disk_usage(layout.machines_folder(self.settings.home)).free >> 20
        reserve_mib = self.settings.vmm.disk_reserve_mib
        full = f"Its disk has less than {reserve_mib} MiB free (vmm.disk_reserve_mib)."
        self._set("disk", full if free_mib < reserve_mib else "")

    async def check_vmm(self, prepare: Callable[[], Awaitable[object]]) -> None:
        await self._check("vmm", "It has no VMM", prepare())

    async def check_starts(self) -> None:
        await self.check_disk()
        if self._problems.keys() - {"test-vm"}:
            self.forget_failures()  # Their cause is known.
        elif self._failures >= _FAILURES_BEFORE_TEST_VM and time.monotonic() >= self._next_test:
            await self._check("test-vm", "A test VM did not start", self.test_vm())
            self._next_test = time.monotonic() + _TEST_VM_PAUSE_SECONDS
            self.forget_failures()

    async def _check(self, check: str, summary: str, work: Awaitable[object]) -> None:
        try:
            await work
        except Exception as error:
            cause = (str(error) or type(error).__name__).splitlines()[0][:_MAX_CAUSE_LENGTH]
            self._set(check, f"{summary}: {cause.rstrip('.')}.")
        else:
            self._set(check, "")

    def _set(self, check: str, problem: str) -> None:
        if problem:
            if check not in self._problems:
                log.warning("cannot start VMs", extra={"problem": problem})
            self._problems[check] = problem
        elif self._problems.pop(check, ""):
            log.info("a problem has ended", extra={"check": check})
