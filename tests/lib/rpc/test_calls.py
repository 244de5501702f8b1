"""`serve` and `dial`, over a real socket."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc import channels
from caisson_lib.rpc.caller import CALLER, current_caller
from caisson_lib.rpc.dial import dial, opened
from caisson_lib.rpc.serve import serve
from caisson_proto.api.v1 import file_pb2
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.file_pb2_grpc import FileServiceStub

SERVICE = file_pb2.DESCRIPTOR.services_by_name["FileService"]
STAT = file_pb2.StatFileRequest(path="a")


class Servicer:
    def __init__(self, **methods):
        vars(self).update({method.name: None for method in SERVICE.methods} | methods)


@pytest.fixture
def address(tmp_path_factory):
    return f"unix:{tmp_path_factory.mktemp('calls')}/socket"


@pytest.fixture
def connected(address):
    @asynccontextmanager
    async def connect(**methods):
        async with serve(address, {SERVICE: Servicer(**methods)}), dial(address, "vmm") as channel:
            yield FileServiceStub(channel)

    return connect


async def whoami(request):
    return file_pb2.StatFileResponse(info={"owner": current_caller().key_id})


async def failure(call):
    with pytest.raises(CaissonError) as raised:
        await call
    return raised.value


async def test_the_caller_travels_with_its_call_and_no_other(connected):
    async def as_key(files, key_id):
        CALLER.set(Caller(key_id=key_id))
        return (await files.StatFile(STAT)).info.owner

    async with connected(StatFile=whoami) as files:
        assert await asyncio.gather(as_key(files, "a"), as_key(files, "b")) == ["a", "b"]
        assert (await failure(files.StatFile(STAT))).reason == Reason.UNAUTHENTICATED


@pytest.mark.parametrize("message", ["Füll.", "é" * 50000], ids=["short", "long"])
async def test_an_error_keeps_its_reason_and_message(connected, message):
    async def fail(request):
        raise CaissonError(Reason.DISK_FULL, message)

    async with connected(StatFile=fail) as files:
        error = await failure(files.StatFile(STAT))
    assert error.reason == Reason.DISK_FULL
    assert error.message[:500] == message[:500]


async def test_a_crash_is_logged_and_not_shown(connected, caplog):
    async def crash(request):
        raise RuntimeError("private")

    async with connected(StatFile=crash) as files:
        error = await failure(files.StatFile(STAT))
    assert error.reason == Reason.INTERNAL
    assert "private" not in error.message
    assert "private" in caplog.text


async def test_an_invalid_request_never_reaches_the_servicer(connected):
    async with connected() as files:
        error = await failure(files.StatFile(file_pb2.StatFileRequest()))
    assert error.reason == Reason.INVALID_ARGUMENT
    assert error.message.startswith("path: ")


async def test_a_deadline_ends_a_call(connected):
    async with connected(StatFile=lambda request: asyncio.Future()) as files:
        error = await failure(files.StatFile(STAT, timeout=0.2))
    assert error.reason == Reason.DEADLINE_EXCEEDED


async def test_a_call_waits_for_a_peer_that_is_starting(address):
    CALLER.set(Caller(key_id="a"))
    async with dial(address, "vmm") as channel:
        call = asyncio.create_task(FileServiceStub(channel).StatFile(STAT))
        await asyncio.sleep(0.2)
        async with serve(address, {SERVICE: Servicer(StatFile=whoami)}):
            assert (await call).info.owner == "a"


async def test_an_absent_peer_is_named(address, monkeypatch):
    monkeypatch.setattr(channels, "RECONNECT_SECONDS", 0.1)
    async with dial(address, "vmm") as channel:
        error = await failure(FileServiceStub(channel).StatFile(STAT))
    assert error.reason == Reason.UNAVAILABLE
    assert "vmm" in error.message


async def test_leaving_a_stream_ends_it_at_the_server(connected):
    ended = asyncio.Event()

    async def endless(request):
        try:
            while True:
                yield file_pb2.ReadFileResponse(data=b"x")
        finally:
            ended.set()

    async with connected(ReadFile=endless) as files:
        async with opened(files.ReadFile(file_pb2.ReadFileRequest(path="a"))) as parts:
            assert (await anext(parts)).data == b"x"
        await asyncio.wait_for(ended.wait(), 60)


async def test_an_endless_upload_learns_why_it_was_refused(connected):
    async def refuse(requests):
        await anext(requests)
        raise CaissonError(Reason.DISK_FULL, "Full.")

    async def endless():
        while True:
            yield file_pb2.WriteFileRequest(data=bytes(1 << 18))

    async with connected(WriteFile=refuse) as files:
        assert (await failure(files.WriteFile(endless()))).reason == Reason.DISK_FULL
