"""Simulated workers, all in one process: `python -m caisson_bench.scale.worker COUNT`.

Each joins, renews, serves and dials with the vmm's own code, under a certificate and on a port of
its own. It has no VM and no gateway: a machine is an entry in a table, and starts at once. The
table outlives the process, as VMs outlive a vmm.
"""

import asyncio
import secrets
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NoReturn

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.home import Home
from caisson_lib.base.tasks import Tasks
from caisson_lib.rpc.transport import Transport
from caisson_lib.service.process import run_service
from caisson_lib.settings import Settings
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.api.v1.template_pb2 import Template
from caisson_proto.api.v1.worker_pb2 import Capacity
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub
from caisson_proto.vmm.v1 import machine_pb2 as pb
from caisson_scheduler.model.shape import default_shape
from caisson_vmm.worker.join import Enrolment

DRIVER = "simulated"
_BEAT_SECONDS = 2
_FIRST_PORT = 20_000
_CAPACITY = Capacity(cpus=32, memory_mib=256 * 1024, sandboxes=256, disk_mib=256 * 1024)


class SimulatedMachines:
    """MachineService, as far as creates, pools and deletes need it: one base, and no store."""

    def __init__(self, kept: Path, shape: Shape) -> None:
        self._kept, self._shape = kept, shape
        listed = pb.ListMachinesResponse.FromString(kept.read_bytes() if kept.exists() else b"")
        self._machines = {status.machine.sandbox_id: status for status in listed.machines}

    def keep(self) -> None:
        self._kept.write_bytes(self._listed().SerializeToString())

    def _listed(self) -> pb.ListMachinesResponse:
        return pb.ListMachinesResponse(machines=self._machines.values())

    def _epoch(self, machine: pb.MachineRef) -> int | None:
        found = self._machines.get(machine.sandbox_id)
        if found and found.machine.epoch > machine.epoch:
            raise CaissonError(Reason.WRONG_STATE, "The sandbox has a newer machine.")
        return found.machine.epoch if found else None

    async def StartMachine(self, request: pb.StartMachineRequest) -> pb.StartMachineResponse:
        self._epoch(request.machine)
        if request.template != "base":
            raise CaissonError(Reason.TEMPLATE_NOT_FOUND, "A simulated worker starts only `base`.")
        if request.shape != self._shape:
            raise CaissonError(Reason.TEMPLATE_NOT_READY, "A simulated worker has only one shape.")
        self._machines[request.machine.sandbox_id] = pb.MachineStatus(
            machine=request.machine, state=pb.MACHINE_STATE_RUNNING, idle_seconds=1
        )
        return pb.StartMachineResponse()

    async def BindMachine(self, request: pb.BindMachineRequest) -> pb.BindMachineResponse:
        if self._epoch(request.machine) != request.machine.epoch:
            raise CaissonError(Reason.NOT_RESIDENT, "The machine is not on this worker.")
        return pb.BindMachineResponse()

    async def DestroyMachine(self, request: pb.DestroyMachineRequest) -> pb.DestroyMachineResponse:
        if self._epoch(request.machine) is not None:
            del self._machines[request.machine.sandbox_id]
        return pb.DestroyMachineResponse(volumes_stored=not request.volume_revisions)

    async def ListMachines(self, request: pb.ListMachinesRequest) -> pb.ListMachinesResponse:
        return self._listed()

    def __getattr__(self, method: str) -> Any:
        def refuse(request: object) -> NoReturn:
            raise CaissonError(Reason.INVALID_ARGUMENT, f"A simulated worker has no {method}.")

        return refuse


def _report(settings: Settings) -> HeartbeatRequest:
    shape = default_shape(settings.scheduler).to_proto()
    return HeartbeatRequest(
        worker_id=settings.worker_id,
        port=settings.cluster.worker_port,
        driver=DRIVER,
        driver_reason="It is part of a benchmark, and runs no VM.",
        platform=DRIVER,
        capacity=_CAPACITY,
        templates=[Template(name="base", prepared_shapes=[shape])],
        incarnation=1,
        start_id=secrets.token_hex(8),
    )


@asynccontextmanager
async def _worker(settings: Settings, first_beat: float) -> AsyncIterator[None]:
    settings.home.prepare()
    enrolment, transport = Enrolment(settings), Transport(settings, "vmm")
    await enrolment.begin()
    report = _report(settings)
    (shape,) = report.templates[0].prepared_shapes
    machines = SimulatedMachines(settings.home.path / "machines", shape)
    service = pb.DESCRIPTOR.services_by_name["MachineService"]
    async with transport.serve({service: machines}), transport.dial("scheduler") as channel:
        fleet = FleetServiceStub(channel)

        async def beat() -> None:
            # Each keeps to a moment of its own, as machines that started apart would.
            await asyncio.sleep((first_beat - time.monotonic()) % _BEAT_SECONDS)
            if (await fleet.Heartbeat(report, timeout=5)).next_incarnation:
                raise CaissonError(Reason.WRONG_STATE, f"{report.worker_id} was given up.")

        async with Tasks() as tasks:
            tasks.every(_BEAT_SECONDS / 2, beat)
            tasks.every(60, enrolment.renew_if_due)
            yield
    machines.keep()


def _settings_of(shared: Settings, number: int) -> Settings:
    name = f"{DRIVER}-{number}"
    return shared.model_copy(
        update={
            "home": Home(shared.home.state(name)),
            "vmm": shared.vmm.model_copy(update={"worker_id": name}),
            "cluster": shared.cluster.model_copy(update={"worker_port": _FIRST_PORT + number}),
        }
    )


@asynccontextmanager
async def _running(settings: Settings) -> AsyncIterator[None]:
    count, now = int(sys.argv[1]), time.monotonic()
    async with AsyncExitStack() as stack:
        for number in range(count):
            first_beat = now + _BEAT_SECONDS * number / count
            await stack.enter_async_context(_worker(_settings_of(settings, number), first_beat))
        yield


if __name__ == "__main__":
    run_service("vmm", _running)
