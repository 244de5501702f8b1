"""A real scheduler and the vmm's real store of responses behind a rig's gateway, with no VM."""

import asyncio
import secrets
import threading
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

from caisson_bench.harness.namespaces import Namespace
from caisson_lib.base.tasks import Tasks
from caisson_lib.rpc.serve import serve, service_of
from caisson_proto.scheduler.v1.claim_pb2_grpc import ClaimServiceStub
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub
from caisson_proto.vmm.v1 import response_pb2
from caisson_vmm.rpc.responses import ResponseServicer
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.local import LocalObjects
from caisson_vmm.worker.keys import WorkerKeys
from caisson_vmm.worker.responses import Responses
from tests.scheduler.cluster import Cluster
from tests.support.gateway import PATIENCE, Guest
from tests.support.policies import policy


async def responses_on(stack, scheduler, worker_id, objects_with, folder):
    """One worker's part. `objects_with` opens its store, given its keys and its cache."""
    channel = scheduler._channel
    keys = WorkerKeys(FleetServiceStub(channel), SimpleNamespace(worker_id=worker_id))
    objects = objects_with(keys, ChunkCache(folder / "cache", 1 << 30))
    (scratch := folder / "scratch").mkdir()
    tasks = await stack.enter_async_context(Tasks())
    responses = Responses(objects, ClaimServiceStub(channel), worker_id, scratch, tasks, lambda: 0)
    tasks.every(5, responses.tend)
    return responses, objects


class Backend:
    """It runs on a loop of its own."""

    def __init__(self, loop):
        self._loop = loop
        self._stack = AsyncExitStack()

    def wait(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(PATIENCE)

    def call(self, method, **fields):
        return self.wait(self.scheduler.call(method, **fields))

    async def _start(self, database_url, address, folder):
        self.cluster = await self._stack.enter_async_context(Cluster(database_url))
        self.cluster.worker.capacity.memory_mib = 1 << 20
        self.cluster.worker.capacity.cpus = 1024
        self.scheduler = await self.cluster.scheduler()
        self.responses, self.objects = await responses_on(
            self._stack,
            self.scheduler,
            "one",
            lambda keys, cache: LocalObjects(folder / "store", keys, cache),
            folder,
        )
        servicers = {service_of(response_pb2): ResponseServicer(self.responses)}
        await self._stack.enter_async_context(serve(address, servicers))


@contextmanager
def running_backend(rig, database_url, folder):
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    backend = Backend(loop)
    try:
        backend.wait(backend._start(database_url, rig.netgw.home.socket("vmm"), folder))
        yield backend
    finally:
        backend.wait(backend._stack.aclose())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class RecordingGuest(Guest):
    """A network whose sandbox the scheduler knows too. `secret` is one of its scope's."""

    def __init__(self, rig, backend, scope, *allow, deny=(), secret="", record="", replay=""):
        self.rig, self.scope, self._backend = rig, scope, backend
        self.value = secrets.token_hex(8)
        self._secrets = [secret] if secret else []
        self._recordings = {"record": record, "replay": replay}
        self.id = backend.call("CreateSandbox", caller=scope, policy=self._recordings).sandbox.id
        grant = self._grant(allow, deny)
        self.placeholder = grant.placeholders.get(secret)
        created = rig.netgw.CreateNetwork(sandbox_id=self.id, grant=grant)
        self.namespace = Namespace(Path(created.namespace_path))

    def _grant(self, allow, deny):
        asked = policy(*allow, deny=deny)
        asked.record, asked.replay = self._recordings.values()
        fields = {"sandbox_id": self.id, "scope": self.scope, "secrets": self._secrets}
        return self.rig.vault.IssueGrant(worker_id="local", policy=asked, **fields).grant

    def switch(self, *allow, record="", replay=""):
        self._recordings = {"record": record, "replay": replay}
        self._backend.call("UpdateSandbox", sandbox_id=self.id, policy=self._recordings)
        self.set_policy(*allow)

    def close(self):
        self.rig.netgw.DeleteNetwork(sandbox_id=self.id)
        self._backend.call("DeleteSandbox", sandbox_id=self.id)
