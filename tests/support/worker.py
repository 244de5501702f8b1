"""A real vmm, called directly. The scheduler is held down, so that it removes no machine."""

import secrets
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import grpc

from caisson_lib.base.errors import from_rpc_error
from caisson_lib.rpc.serve import FLOW_CONTROL
from caisson_proto.api.v1 import file_pb2_grpc, process_pb2, process_pb2_grpc
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.vmm.v1 import machine_pb2, machine_pb2_grpc
from tests.support.installation import PATIENCE
from tests.support.keys import stand_in_key_service

SHAPE = Shape(cpus=1, memory_mib=256, disk_mib=512)
# The settings of an installation that is to be used as a `Worker`.
WORKER_SETTINGS = {
    "scheduler": {
        "pool_size": 0,
        "default_memory_mib": SHAPE.memory_mib,
        "default_disk_mib": SHAPE.disk_mib,
    }
}


@contextmanager
def typed_errors():
    try:
        yield
    except grpc.RpcError as error:
        raise from_rpc_error(error, "vmm") from None


@dataclass
class Result:
    stdout: str
    stderr: str
    code: int


class Worker:
    def __init__(self, installation):
        self.installation = installation
        self.home = self.installation.home
        self._stack = ExitStack()

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.installation.failpoint("supervisor.start.scheduler"))
            self.installation.kill("scheduler")
            self.keys = stack.enter_context(stand_in_key_service(self.home))
            # As the api dials it. gRPC's own window grows past the output that a small VM retains.
            channel = grpc.insecure_channel(self.home.socket("vmm"), FLOW_CONTROL)
            stack.enter_context(channel)
            self.machines = machine_pb2_grpc.MachineServiceStub(channel)
            self.processes = process_pb2_grpc.ProcessServiceStub(channel)
            self.files = file_pb2_grpc.FileServiceStub(channel)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure):
        return self._stack.__exit__(*failure)

    def call(self, method, **fields):
        """Calls a unary RPC of MachineService."""
        request = getattr(machine_pb2, f"{method}Request")(**fields)
        with typed_errors():
            return getattr(self.machines, method)(request, timeout=PATIENCE, wait_for_ready=True)

    def prepare(self, template="base", shape=SHAPE, tenant=""):
        request = machine_pb2.PrepareBaseRequest(template=template, shape=shape, tenant=tenant)
        with typed_errors():
            return [reply.progress for reply in self.machines.PrepareBase(request)]

    def start(self, ref=None, **fields):
        """Starts a machine, by default from `base`, and gives its MachineRef."""
        ref = ref or machine_pb2.MachineRef(sandbox_id=secrets.token_hex(8), epoch=1)
        if "snapshot_id" not in fields:
            fields = {"template": "base", "shape": SHAPE, **fields}
        self.call("StartMachine", machine=ref, **{"binding": {}, **fields})
        return ref

    @contextmanager
    def machine(self, **fields):
        ref = self.start(**fields)
        try:
            yield ref
        finally:
            self.call("DestroyMachine", machine=ref)

    def snapshot(self, ref, **fields):
        snapshot_id = secrets.token_hex(8)
        self.call("SnapshotMachine", machine=ref, snapshot_id=snapshot_id, **fields)
        return snapshot_id

    def status(self, ref):
        listed = self.call("ListMachines").machines
        return next((s for s in listed if s.machine.sandbox_id == ref.sandbox_id), None)

    def folder(self, ref):
        return self.home.state("vmm") / "machines" / ref.sandbox_id

    def pid(self, ref):
        return int((self.folder(ref) / "pid").read_text())

    def detach(self, ref, script, timeout):
        """Starts a command, and gives its pid."""
        command = {"argv": ["sh", "-c", script], "timeout_ms": timeout * 1000}
        request = process_pb2.StartProcessRequest(
            sandbox_id=ref.sandbox_id, command=command, detach=True
        )
        with typed_errors():
            (reply,) = self.processes.StartProcess(request, timeout=PATIENCE)
        return reply.event.started

    def run(self, ref, script, check=True, **command):
        request = process_pb2.StartProcessRequest(
            sandbox_id=ref.sandbox_id, command={"argv": ["sh", "-c", script], **command}
        )
        with typed_errors():
            replies = self.processes.StartProcess(request, timeout=PATIENCE, wait_for_ready=True)
            events = [reply.event for reply in replies]
        result = Result(
            b"".join(event.stdout for event in events).decode(),
            b"".join(event.stderr for event in events).decode(),
            events[-1].exited.code,
        )
        assert not check or result.code == 0, result
        return result
