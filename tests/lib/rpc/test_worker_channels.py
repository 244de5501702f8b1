import asyncio
from types import SimpleNamespace

import pytest

from caisson_lib.rpc.channels import CountedChannel
from caisson_lib.rpc.dial import opened
from caisson_lib.rpc.serve import serve
from caisson_lib.rpc.transport import Transport
from caisson_lib.rpc.worker_channels import WorkerChannels
from caisson_lib.settings import Settings
from caisson_proto.api.v1 import file_pb2
from caisson_proto.api.v1.file_pb2_grpc import FileServiceStub


class Files:
    def __init__(self):
        self.changes = asyncio.Queue()

    async def StatFile(self, request):
        return file_pb2.StatFileResponse(info={"owner": "me"})

    async def WatchFiles(self, request):
        while True:
            yield file_pb2.WatchFilesResponse(path=await self.changes.get())

    def __getattr__(self, method):
        return self.StatFile


@pytest.fixture
async def worker(tmp_path_factory, monkeypatch):
    address, files = f"unix:{tmp_path_factory.mktemp('worker')}/vmm", Files()
    closed, close = [], CountedChannel.close
    monkeypatch.setattr(CountedChannel, "close", lambda it: closed.append(it) or close(it))
    async with (
        serve(address, {file_pb2.DESCRIPTOR.services_by_name["FileService"]: files}),
        WorkerChannels(Transport(Settings.model_construct(), "api")) as channels,
    ):
        await asyncio.sleep(0)
        yield SimpleNamespace(
            stub=FileServiceStub(channels.to(address)),
            sweep=channels.close_unused,
            changes=files.changes,
            closed=closed,
        )


async def test_a_channel_is_closed_once_unused_and_its_stub_still_works(worker):
    request = file_pb2.StatFileRequest(sandbox_id="box", path="a")
    for _ in range(3):
        await worker.stub.StatFile(request)
        await worker.sweep()
    assert not worker.closed
    for _ in range(3):
        await worker.sweep()
        assert len(worker.closed) == 1
    assert (await worker.stub.StatFile(request)).info.owner == "me"


async def test_a_silent_stream_keeps_its_channel(worker):
    request = file_pb2.WatchFilesRequest(sandbox_id="box", path="a")
    async with opened(worker.stub.WatchFiles(request)) as changes:
        for path in "abc":
            worker.changes.put_nowait(path)
            assert (await anext(changes)).path == path
            await worker.sweep()
    assert not worker.closed
    await worker.sweep()
    assert len(worker.closed) == 1
