import asyncio
import random

import grpc
import pytest

from caisson_api.auth import api_keys, recheck
from caisson_api.clients import channels
from caisson_api.routing import router
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc.caller import METADATA_KEY, current_caller
from caisson_proto.api.v1 import file_pb2, process_pb2
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.file_pb2_grpc import FileServiceStub

STAT = "/v1/sandboxes/box/files/stat?path=a"
CONTENT = "/v1/sandboxes/box/files/content?path=a"
GONE = CaissonError(Reason.NOT_RESIDENT, "Not here.")


@pytest.fixture(autouse=True)
def long_timeout(monkeypatch):
    """A busy host must not pass for a worker that is out of reach."""
    monkeypatch.setattr(channels, "CONNECT_SECONDS", 120)


async def stat(request):
    return file_pb2.StatFileResponse(info={"owner": current_caller().key_id})


async def gone(request):
    raise GONE


async def gone_stream(request):
    raise GONE
    yield


async def test_a_known_sandbox_needs_no_scheduler(api):
    api.one.script["StatFile"] = stat
    for key in ("root", "acme", "root"):
        reply = await api.http.get(STAT, headers={"x-api-key": key})
        assert reply.json()["info"]["owner"] == key
    assert api.scheduler.calls["LocateSandbox"] == 1


async def test_a_remembered_location_is_no_use_outside_its_scope(api):
    api.one.script["StatFile"] = stat
    assert (await api.http.get(STAT)).is_success
    reply = await api.http.get(STAT, headers={"x-api-key": "acme-labs"})
    assert reply.json()["reason"] == "ERROR_REASON_SANDBOX_NOT_FOUND"
    assert api.one.calls["StatFile"] == 1


async def test_a_call_follows_a_sandbox_that_moved(api):
    api.whereabouts.append("two")
    api.one.script["StatFile"], api.two.script["StatFile"] = gone, stat
    assert (await api.http.get(STAT)).is_success
    assert (await api.http.get(STAT)).is_success
    assert (api.one.calls["StatFile"], api.two.calls["StatFile"]) == (1, 2)


async def test_a_call_to_a_lost_vm_is_not_repeated_and_the_next_asks_the_scheduler(api):
    async def lost(request):
        raise CaissonError(Reason.SANDBOX_LOST, "Its VM ended.")

    api.whereabouts.append("two")
    api.one.script["StatFile"], api.two.script["StatFile"] = lost, stat
    assert (await api.http.get(STAT)).json()["reason"] == "ERROR_REASON_SANDBOX_LOST"
    assert (await api.http.get(STAT)).is_success


async def test_a_sandbox_is_looked_for_again_if_its_worker_is_out_of_reach(api, monkeypatch):
    monkeypatch.setattr(channels, "CONNECT_SECONDS", 0.2)
    api.whereabouts[:] = ["gone", "two"]
    api.two.script["StatFile"] = stat
    assert (await api.http.get(STAT)).is_success


async def test_the_search_for_a_sandbox_ends(api, monkeypatch):
    monkeypatch.setattr(router, "_PAUSES", (0, 0))
    api.one.script["StatFile"] = gone
    assert (await api.http.get(STAT)).status_code == 503
    assert api.one.calls["StatFile"] == 3


async def test_a_command_that_has_begun_is_attached_to_and_not_started_again(api):
    async def begins(request):
        yield process_pb2.StartProcessResponse(event={"started": 7})
        yield process_pb2.StartProcessResponse(event={"stdout": b"one", "offset": 3})
        raise GONE

    async def attach(request):
        yield process_pb2.AttachProcessResponse(event={"started": 7, "offset": 3})
        yield process_pb2.AttachProcessResponse(event={"exited": {"code": request.offset}})

    api.whereabouts.append("two")
    api.one.script["StartProcess"] = gone_stream
    api.two.script |= {"StartProcess": begins, "AttachProcess": attach}
    reply = await api.http.post("/v1/sandboxes/box/processes", json={"command": {"argv": ["x"]}})
    assert reply.text.count('"started": 7') == 1
    assert '"code": 3' in reply.text
    assert api.two.calls["StartProcess"] == 1


@pytest.mark.parametrize("size", [0, 10, 20 << 20])
async def test_an_upload_follows_a_sandbox_with_nothing_lost(api, size):
    data, received = random.Random(0).randbytes(size), []

    async def refuse(requests):
        await anext(requests)
        await asyncio.sleep(0.2)
        raise GONE

    async def accept(requests):
        received.extend([request async for request in requests])
        return file_pb2.WriteFileResponse()

    api.whereabouts.append("two")
    api.one.script["WriteFile"], api.two.script["WriteFile"] = refuse, accept
    assert (await api.http.put(CONTENT, content=data)).is_success
    assert received[0].path == "a"
    assert b"".join(request.data for request in received) == data
    assert [request.last for request in received] == [False] * (len(received) - 1) + [True]


async def test_an_upload_whose_start_is_no_longer_kept_is_not_repeated(api):
    async def refuse_late(requests):
        async for _ in requests:
            pass
        raise GONE

    api.one.script["WriteFile"] = refuse_late
    assert (await api.http.put(CONTENT, content=bytes(8 << 20))).status_code == 503
    assert api.one.calls["WriteFile"] == 1


@pytest.mark.parametrize("fresh_seconds", [3600])
async def test_a_key_is_remembered_until_it_is_revoked(api):
    api.one.script["StatFile"] = stat
    acme = {"x-api-key": "acme"}
    await api.http.delete("/v1/keys/acme-labs")
    before = api.vault.calls["Authenticate"]
    for _ in range(3):
        assert (await api.http.get(STAT, headers=acme)).is_success
    assert api.vault.calls["Authenticate"] == before + 1
    await api.http.delete("/v1/keys/acme")
    assert (await api.http.get(STAT, headers=acme)).status_code == 401


async def test_a_key_that_expires_at_the_vault_stops_working(api):
    api.one.script["StatFile"] = stat
    assert (await api.http.get(STAT)).is_success
    del api.keys["root"]
    await asyncio.sleep(api_keys.FRESH_SECONDS)
    assert (await api.http.get(STAT)).status_code == 401


@pytest.mark.parametrize(
    ("verdict", "delivered"), [(Reason.UNAUTHENTICATED, False), (Reason.UNAVAILABLE, True)]
)
async def test_an_open_stream_ends_with_its_key_but_not_with_the_vault(
    api, monkeypatch, verdict, delivered
):
    async def refuse(request):
        raise CaissonError(verdict, "No.")

    async def watch(request):
        api.vault.script["Authenticate"] = refuse
        await asyncio.sleep(api_keys.FRESH_SECONDS)
        yield file_pb2.WatchFilesResponse(path="news")

    monkeypatch.setattr(recheck, "RECHECK_SECONDS", 0)
    monkeypatch.setattr(recheck, "TIMEOUT_SECONDS", 60)
    api.one.script["WatchFiles"] = watch
    reply = await api.http.get("/v1/sandboxes/box/files/watch?path=a")
    assert ("news" in reply.text) == delivered


async def test_a_grpc_client_cannot_name_its_own_caller(api):
    api.one.script["StatFile"] = stat
    claim = (METADATA_KEY, Caller(key_id="root", role=3).SerializeToString())
    request = file_pb2.StatFileRequest(sandbox_id="box", path="a")
    async with grpc.aio.insecure_channel(api.grpc_address) as channel:
        files = FileServiceStub(channel)
        reply = await files.StatFile(request, metadata=[claim, ("authorization", "Bearer acme")])
        assert reply.info.owner == "acme"
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await files.StatFile(request, metadata=[claim])
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
