"""A worker and a vault that keep the contracts of their protos, in memory.

They let a test stop any call half-way, or have it fail. tests/vmm/rpc/test_machine_contract.py
holds the worker to the same rules as the real vmm.
"""

import asyncio
import os
from collections import defaultdict
from dataclasses import dataclass, field

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.api.v1.template_pb2 import Template
from caisson_proto.api.v1.worker_pb2 import Capacity
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_proto.vault.v1 import data_key_pb2, grant_pb2
from caisson_proto.vmm.v1 import machine_pb2 as pb

RUNNING, PAUSED, LOST = pb.MACHINE_STATE_RUNNING, pb.MACHINE_STATE_PAUSED, pb.MACHINE_STATE_LOST
DEFAULT_SHAPE = Shape(cpus=1, memory_mib=512, disk_mib=4096)


class Gate:
    def __init__(self):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()

    def open(self):
        self.opened.set()


class Scripted:
    """Serves each RPC `Name` by the method `_Name`."""

    def __init__(self):
        self.calls = []
        self.down = False
        self._errors = defaultdict(list)
        self._gates = defaultdict(list)

    def fail(self, name, reason, after=0):
        """Refuses one call, after letting `after` through."""
        self._errors[name] += [None] * after + [CaissonError(reason, f"{name} was refused.")]

    def gate(self, name):
        """Does the next such call, but keeps its answer until the gate is opened."""
        self._gates[name].append(gate := Gate())
        return gate

    def __getattr__(self, name):
        if not name[0].isupper():
            raise AttributeError(name)

        async def call(request):
            if self.down:
                raise CaissonError(Reason.UNAVAILABLE, "It is down.")
            self.calls.append(name)
            if self._errors[name] and (error := self._errors[name].pop(0)):
                raise error
            response = getattr(self, f"_{name}")(request)
            if self._gates[name]:
                gate = self._gates[name].pop(0)
                gate.reached.set()
                await gate.opened.wait()
            return response

        return call


@dataclass
class Machine:
    epoch: int
    binding: pb.Binding | None
    state: int = RUNNING
    idle_seconds: float = 0
    # What the guest holds, and each volume's contents by path.
    contents: str = ""
    volumes: dict = field(default_factory=dict)
    # Both, as they were when it was last saved or restored.
    saved: tuple | None = None
    lost_reason: str = "the guest crashed"
    waits_for_store: str = ""
    hung: bool = False
    shape: Shape = field(default_factory=Shape)


class Salvaged(tuple):
    """A snapshot of a lost machine, which has no memory to resume."""


class Worker(Scripted):
    def __init__(self, address, name="one"):
        super().__init__()
        self.address, self.name = address, name
        self.problem = self.platform = ""
        self.encrypts = self.resizes = True
        # Why each start of a template or a snapshot is refused. `None` stands for all.
        self.refusals = {}
        self.starts, self.preparations = [], []
        self.capacity = Capacity(cpus=4, memory_mib=8192, sandboxes=200, disk_mib=8192)
        self.prepared = {"base": [DEFAULT_SHAPE], "data": []}
        self.machines = {}
        self.objects = {}

    def report(self):
        return HeartbeatRequest(
            worker_id=self.name,
            problem=self.problem,
            platform=self.platform,
            encrypts=self.encrypts,
            resizes=self.resizes,
            address=self.address,
            driver="qemu",
            max_bases=32,
            capacity=self.capacity,
            templates=[Template(name=n, prepared_shapes=s) for n, s in self.prepared.items()],
        )

    def _current(self, ref):
        machine = self.machines.get(ref.sandbox_id)
        if machine and machine.epoch > ref.epoch:
            raise CaissonError(Reason.WRONG_STATE, "It has a newer VM.")
        return machine

    def _exact(self, ref, lost_too=False):
        machine = self._current(ref)
        if not machine or (machine.epoch != ref.epoch and machine.state != LOST):
            raise CaissonError(Reason.NOT_RESIDENT, "It is not here.")
        if machine.state == LOST and not lost_too:
            raise CaissonError(Reason.SANDBOX_LOST, "It is lost.")
        return machine

    def _stored(self, object_id):
        if object_id not in self.objects:
            raise CaissonError(Reason.SNAPSHOT_CORRUPT, f"Object {object_id} is missing.")
        return self.objects[object_id]

    def _shapes(self, template):
        if template not in self.prepared:
            raise CaissonError(Reason.TEMPLATE_NOT_FOUND, "There is no such template.")
        return self.prepared[template]

    def _require_idle(self, machine, seconds):
        if machine.idle_seconds < seconds:
            raise CaissonError(Reason.WRONG_STATE, "It is in use.")

    def _save_volumes(self, machine, revisions):
        if revisions.keys() - machine.volumes.keys():
            raise CaissonError(Reason.INVALID_ARGUMENT, "No volume is mounted there.")
        for path, revision_id in revisions.items():
            self.objects[revision_id] = machine.volumes[path]

    async def PrepareBase(self, request):
        self.calls.append("PrepareBase")
        self.preparations.append(request)
        self._refuse(request.template)
        if request.shape not in self._shapes(request.template):
            self.prepared[request.template].append(request.shape)
            yield pb.PrepareBaseResponse(progress="booted")

    def _refuse(self, source):
        if reason := self.refusals.get(source, self.refusals.get(None)):
            raise CaissonError(reason, f"Worker {self.name} cannot start it.")

    def _StartMachine(self, request):
        self.starts.append(request)
        self._refuse(request.snapshot_id or request.template)
        old = self._current(request.machine)
        if old and old.epoch == request.machine.epoch:
            self._exact(request.machine)
            return pb.StartMachineResponse()
        binding = request.binding if request.HasField("binding") else None
        machine = Machine(request.machine.epoch, binding, shape=request.shape)
        if request.own_disks:
            if not old:
                raise CaissonError(Reason.NOT_FOUND, "It has no such disk.")
            machine.contents, machine.volumes = old.contents, old.volumes
        elif request.snapshot_id:
            snapshot = self._stored(request.snapshot_id)
            if isinstance(snapshot, Salvaged) and not request.cold:
                raise CaissonError(Reason.SNAPSHOT_INCOMPATIBLE, "It holds only disks.")
            machine.contents, machine.volumes = snapshot[0], dict(snapshot[1])
            machine.saved = None if request.cold else snapshot
        elif request.shape not in self._shapes(request.template):
            raise CaissonError(Reason.TEMPLATE_NOT_READY, "It has no base.")
        for volume in request.volumes:
            if request.cold or volume.path not in machine.volumes:
                machine.volumes[volume.path] = self._stored(volume.revision_id)
        self.machines[request.machine.sandbox_id] = machine
        return pb.StartMachineResponse()

    def _BindMachine(self, request):
        self._exact(request.machine).binding = request.binding
        return pb.BindMachineResponse()

    def _PauseMachine(self, request):
        machine = self._exact(request.machine)
        self._require_idle(machine, request.min_idle_seconds)
        machine.state = PAUSED
        return pb.PauseMachineResponse()

    def _UnpauseMachine(self, request):
        self._exact(request.machine).state = RUNNING
        return pb.UnpauseMachineResponse()

    def _GrowMachineDisk(self, request):
        machine = self._exact(request.machine)
        machine.state = RUNNING
        machine.shape.disk_mib = max(machine.shape.disk_mib, request.disk_mib)
        return pb.GrowMachineDiskResponse(problem="It is silent." * machine.hung)

    def _SnapshotMachine(self, request):
        stored = request.snapshot_id in self.objects
        machine = self._exact(request.machine, lost_too=request.salvage or stored)
        if not stored:
            if machine.state != LOST:
                self._require_idle(machine, request.min_idle_seconds)
            if request.only_if_changed and machine.saved == (machine.contents, machine.volumes):
                return pb.SnapshotMachineResponse(unchanged=True)
            self._save_volumes(machine, request.volume_revisions)
            kind = Salvaged if machine.state == LOST else tuple
            machine.saved = kind((machine.contents, dict(machine.volumes)))
            self.objects[request.snapshot_id] = machine.saved
        if request.leave_paused and machine.state != LOST:
            machine.state = PAUSED
        return pb.SnapshotMachineResponse(stored_bytes=1234, unanswered=machine.hung)

    def _SaveVolumes(self, request):
        machine = self._exact(request.machine, lost_too=True)
        self._save_volumes(machine, request.volume_revisions)
        if request.leave_paused and machine.state != LOST:
            machine.state = PAUSED
        return pb.SaveVolumesResponse(unflushed=machine.state == LOST)

    def _DestroyMachine(self, request):
        if machine := self._current(request.machine):
            self._save_volumes(machine, request.volume_revisions)
            del self.machines[request.machine.sandbox_id]
        stored = all(name in self.objects for name in request.volume_revisions.values())
        unflushed = bool(machine and machine.state == LOST and request.volume_revisions)
        return pb.DestroyMachineResponse(volumes_stored=stored, unflushed=unflushed)

    def _ListMachines(self, request):
        return pb.ListMachinesResponse(
            machines=[
                pb.MachineStatus(
                    machine=pb.MachineRef(sandbox_id=name, epoch=machine.epoch),
                    state=machine.state,
                    lost_reason=machine.lost_reason if machine.state == LOST else "",
                    waits_for_store=machine.waits_for_store,
                    idle_seconds=machine.idle_seconds,
                )
                for name, machine in self.machines.items()
            ]
        )

    def _ReadUsage(self, request):
        self._current(request.machine)
        return pb.ReadUsageResponse()

    def _FenceWorker(self, request):
        return pb.FenceWorkerResponse()

    def _FormatVolume(self, request):
        self.objects[request.revision_id] = ""
        return pb.FormatVolumeResponse()

    def _DeleteObjects(self, request):
        for name in request.object_ids:
            self.objects.pop(name, None)
        return pb.DeleteObjectsResponse()


class Vault(Scripted):
    def __init__(self):
        super().__init__()
        self.grants = {}
        self.keys = {}

    def _IssueGrant(self, request):
        self.grants[request.sandbox_id] = request
        placeholders = {
            name: request.inherited_placeholders.get(name, f"{name}-of-{request.sandbox_id}")
            for name in request.secrets
        }
        grant = grant_pb2.Grant(
            scope=request.scope, policy=request.policy, placeholders=placeholders
        )
        return grant_pb2.IssueGrantResponse(grant=grant)

    def _RevokeGrant(self, request):
        self.grants.pop(request.sandbox_id, None)
        return grant_pb2.RevokeGrantResponse()

    def _RecordQuota(self, request):
        return grant_pb2.RecordQuotaResponse()

    def _MakeDataKey(self, request):
        self.keys.setdefault((request.tenant, request.key_id), os.urandom(32))
        return data_key_pb2.MakeDataKeyResponse()

    def _GetDataKey(self, request):
        if secret := self.keys.get((request.tenant, request.key_id)):
            return data_key_pb2.GetDataKeyResponse(secret=secret)
        raise CaissonError(Reason.NOT_FOUND, "There is no such key.")

    def _EraseTenant(self, request):
        self.keys = {k: v for k, v in self.keys.items() if k[1][:8] != request.owner}
        return data_key_pb2.EraseTenantResponse()
