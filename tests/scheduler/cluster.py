"""Real schedulers on a real database, called over gRPC as the api calls them."""

import asyncio
import shutil
import tempfile
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import asyncpg
import pytest
from google.protobuf.message_factory import GetMessageClass

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.home import Home
from caisson_lib.rpc.caller import CALLER
from caisson_lib.rpc.dial import dial
from caisson_lib.rpc.serve import serve
from caisson_lib.settings import Settings
from caisson_proto.api.v1 import (
    build_pb2,
    quota_pb2,
    recording_pb2,
    sandbox_pb2,
    snapshot_pb2,
    store_pb2,
    template_pb2,
    tenant_pb2,
    volume_pb2,
    worker_pb2,
)
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.scheduler.v1 import claim_pb2, fleet_pb2
from caisson_proto.vault.v1 import data_key_pb2, grant_pb2
from caisson_proto.vmm.v1 import machine_pb2
from caisson_scheduler.main import running
from tests.scheduler.stand_ins import Vault, Worker

_QUICK = {
    "default_wait_seconds": 0,
    "pool_size": 0,
    "pool_max_size": 0,
    "reconcile_seconds": 0.1,
    "worker_timeout_seconds": 3600,
}
_MACHINES = machine_pb2.DESCRIPTOR.services_by_name["MachineService"]
_FILES = (sandbox_pb2, snapshot_pb2, template_pb2, volume_pb2, worker_pb2, fleet_pb2)
_FILES += (build_pb2, claim_pb2, quota_pb2, recording_pb2, store_pb2, tenant_pb2)
_METHODS = {
    method.name: method
    for file in _FILES
    for service in file.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class _Folder(Home):
    @property
    def runtime(self):
        return self.path


async def eventually(condition):
    """Gives the first true result of a function or a coroutine function."""
    async with asyncio.timeout(60):
        while True:
            result = condition()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
            await asyncio.sleep(0.02)


@contextmanager
def refused(reason, saying=None):
    with pytest.raises(CaissonError, match=saying) as caught:
        yield
    assert caught.value.reason == reason, caught.value.message


class Scheduler:
    def __init__(self, cluster, home):
        self._cluster, self._home = cluster, home
        self._process = AsyncExitStack()

    async def start(self, **settings):
        settings = Settings(
            home=self._home,
            database_url=self._cluster.url,
            scheduler=_QUICK | settings,
        )
        self.runner = await self._process.enter_async_context(running(settings))
        address = self._home.socket("scheduler")
        self._channel = await self._process.enter_async_context(dial(address, "scheduler"))
        await self.heartbeat()

    async def stop(self):
        """Work under way ends where it is, as in a crash."""
        await self.runner.tasks.__aexit__()
        await self._process.aclose()

    async def restart(self, **settings):
        await self.stop()
        await self.start(**settings)

    async def heartbeat(self):
        for worker in self._cluster.workers:
            await self._method("Heartbeat", "unary_unary")(worker.report())

    def _method(self, name, kind):
        method = _METHODS[name]
        return getattr(self._channel, kind)(
            f"/{method.containing_service.full_name}/{name}",
            request_serializer=lambda request: request.SerializeToString(),
            response_deserializer=GetMessageClass(method.output_type).FromString,
        )

    async def call(self, method, /, caller="", **fields):
        CALLER.set(Caller(scope=caller))
        request = GetMessageClass(_METHODS[method].input_type)(**fields)
        return await self._method(method, "unary_unary")(request)

    def stream(self, method, /, caller="", **fields):
        CALLER.set(Caller(scope=caller))
        request = GetMessageClass(_METHODS[method].input_type)(**fields)
        return self._method(method, "unary_stream")(request)

    async def create(self, **fields):
        return (await self.call("CreateSandbox", **fields)).sandbox

    async def do(self, verb, sandbox, **fields):
        return (await self.call(f"{verb}Sandbox", sandbox_id=sandbox.id, **fields)).sandbox

    async def snapshot(self, sandbox, **fields):
        return (await self.call("CreateSnapshot", sandbox_id=sandbox.id, **fields)).snapshot

    async def fork(self, sandbox, **fields):
        return (await self.call("ForkSandbox", sandbox_id=sandbox.id, **fields)).sandboxes

    async def listed(self, **fields):
        return [sandbox.id for sandbox in (await self.call("ListSandboxes", **fields)).sandboxes]

    async def state(self, sandbox):
        name = sandbox_pb2.SandboxState.Name((await self.do("Get", sandbox)).state)
        return name.removeprefix("SANDBOX_STATE_").lower()

    async def reaches(self, sandbox, state):
        async def has():
            return await self.state(sandbox) == state

        await eventually(has)

    async def events(self, **fields):
        return [response.event async for response in self.stream("WatchEvents", **fields)]

    async def kinds(self, sandbox):
        return [event.kind for event in await self.events(sandbox_id=sandbox.id)]


class Cluster:
    def __init__(self, url):
        self.url = url
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="caisson-"))
        self._stack.callback(shutil.rmtree, self._folder)
        self.worker, self.vault = Worker(f"unix:{self._folder}/vmm.sock"), Vault()
        self.workers = [self.worker]
        grants = grant_pb2.DESCRIPTOR.services_by_name["GrantService"]
        keys = data_key_pb2.DESCRIPTOR.services_by_name["DataKeyService"]
        servicers = {_MACHINES: self.worker, grants: self.vault, keys: self.vault}
        await self._stack.enter_async_context(serve(self.worker.address, servicers))
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def add_worker(self, name, more=None):
        """Call it before `scheduler`. All workers share one store."""
        worker = Worker(f"unix:{self._folder}/{name}.sock", name)
        worker.objects = self.worker.objects
        await self._stack.enter_async_context(
            serve(worker.address, {_MACHINES: worker, **(more or {})})
        )
        self.workers.append(worker)
        return worker

    async def scheduler(self, **settings):
        home = _Folder(Path(tempfile.mkdtemp(dir=self._folder)))
        (home.path / "vault.sock").symlink_to(self._folder / "vmm.sock")
        scheduler = Scheduler(self, home)
        await scheduler.start(**settings)
        self._stack.push_async_callback(scheduler.stop)
        return scheduler

    async def sql(self, query, *values):
        connection = await asyncpg.connect(self.url, server_settings={"search_path": "scheduler"})
        try:
            return await connection.fetch(query, *values)
        finally:
            await connection.close()

    async def is_empty(self):
        """Waits until the worker, the store and the vault hold nothing."""
        await eventually(lambda: not (self.worker.machines or self.worker.objects))
        await eventually(lambda: not self.vault.grants)
