"""Each implementation of MachineService, behind one interface for the contract's rules."""

import os
import secrets
import signal

from caisson_proto.vmm.v1 import machine_pb2 as pb
from caisson_proto.vmm.v1.machine_pb2_grpc import MachineServiceStub
from tests.scheduler.cluster import eventually
from tests.support.installation import PATIENCE
from tests.support.worker import SHAPE

VOLUME = "/data"


def new_id():
    return secrets.token_hex(8)


def new_ref():
    """Not of the first epoch, so that it has an older one."""
    return pb.MachineRef(sandbox_id=new_id(), epoch=2)


class MachineClient:
    """Calls a worker as the scheduler does."""

    def __init__(self, channel):
        self._stub = MachineServiceStub(channel)
        self._started = set()

    async def call(self, method, **fields):
        if method == "StartMachine":
            self._started.add(fields["machine"].sandbox_id)
        request = getattr(pb, f"{method}Request")(**fields)
        return await getattr(self._stub, method)(request, timeout=PATIENCE)

    async def prepare(self, template):
        request = pb.PrepareBaseRequest(template=template, shape=SHAPE)
        return [reply.progress async for reply in self._stub.PrepareBase(request)]

    async def start(self, ref=None, **fields):
        ref = ref or new_ref()
        if not fields.keys() & {"snapshot_id", "own_disks"}:
            fields = {"template": "base", "shape": SHAPE, **fields}
        await self.call("StartMachine", machine=ref, **{"binding": {}, **fields})
        return ref

    async def snapshot(self, ref, **fields):
        fields.setdefault("snapshot_id", new_id())
        await self.call("SnapshotMachine", machine=ref, **fields)
        return fields["snapshot_id"]

    async def listed(self, ref):
        machines = (await self.call("ListMachines")).machines
        return [status for status in machines if status.machine.sandbox_id == ref.sandbox_id]

    async def state(self, ref):
        (status,) = await self.listed(ref)
        assert status.machine == ref
        return status.state

    async def destroy_all(self):
        for sandbox_id in self._started:
            await self.call("DestroyMachine", machine={"sandbox_id": sandbox_id, "epoch": 99})


class RealGuests:
    """What happens to a guest, which MachineService has no call for."""

    def __init__(self, worker, client):
        self._worker, self._client = worker, client

    def write(self, ref, text, folder="/dev/shm"):
        self._worker.run(ref, f"printf {text} > {folder}/file", user="root")

    def read(self, ref, folder="/dev/shm"):
        return self._worker.run(ref, f"cat {folder}/file").stdout

    async def crash(self, ref):
        async def is_lost():
            return await self._client.state(ref) == pb.MACHINE_STATE_LOST

        os.kill(self._worker.pid(ref), signal.SIGKILL)
        await eventually(is_lost)


class StandInGuests:
    """The same, as the scheduler's tests do it to their stand-in."""

    def __init__(self, worker):
        self._machines = worker.machines

    def write(self, ref, text, folder=None):
        if folder:
            self._machines[ref.sandbox_id].volumes[folder] = text
        else:
            self._machines[ref.sandbox_id].contents = text

    def read(self, ref, folder=None):
        machine = self._machines[ref.sandbox_id]
        return machine.volumes[folder] if folder else machine.contents

    async def crash(self, ref):
        self._machines[ref.sandbox_id].state = pb.MACHINE_STATE_LOST
