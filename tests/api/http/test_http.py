import asyncio
import json
from contextlib import suppress

import httpx
import pytest

from caisson_api.http import exchange, server
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import file_pb2

CONTENT = "/v1/sandboxes/box/files/content?path=a"
WATCH = "/v1/sandboxes/box/files/watch?path=a"
MKDIR = "/v1/sandboxes/box/files/mkdir"
LOST = CaissonError(Reason.SANDBOX_LOST, "The VM ended.")
MIB = 1 << 20


def stream(*steps):
    async def run(request):
        for step in steps:
            if isinstance(step, Exception):
                raise step
            yield step

    return run


def events(reply):
    blocks = (block.split("\n") for block in reply.text.removesuffix("\n\n").split("\n\n"))
    fields = (dict(line.split(": ", 1) for line in block) for block in blocks)
    return [(f.get("event"), json.loads(f["data"])) for f in fields if "data" in f]


async def settled(read):
    """The value of a counter once it has stopped rising."""
    value = None
    while not read() or value != read():
        value = read()
        await asyncio.sleep(0.4)
    return value


async def test_a_stream_says_how_it_ended(api):
    change = file_pb2.WatchFilesResponse(path="a\n\ndata: b")
    message = (None, {"path": change.path, "change": "FILE_CHANGE_UNSPECIFIED"})
    error = {"reason": "ERROR_REASON_SANDBOX_LOST", "message": LOST.message}
    for steps, expected in [
        ([], [("end", {})]),
        ([change], [message, ("end", {})]),
        ([change, LOST], [message, ("error", error)]),
    ]:
        api.one.script["WatchFiles"] = stream(*steps)
        reply = await api.http.get(WATCH)
        assert reply.headers["content-type"] == "text/event-stream"
        assert events(reply) == expected


@pytest.mark.parametrize(("method", "url"), [("WatchFiles", WATCH), ("ReadFile", CONTENT)])
async def test_a_failure_before_the_first_message_is_a_plain_error(api, method, url):
    api.one.script[method] = stream(LOST)
    reply = await api.http.get(url)
    assert (reply.status_code, reply.json()["message"]) == (409, LOST.message)


async def test_a_silent_stream_is_kept_alive_and_ends_with_its_client(api, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.05)
    begun, ended = asyncio.Event(), asyncio.Event()

    async def silent(request):
        begun.set()
        try:
            yield await asyncio.Future()
        finally:
            ended.set()

    api.one.script["WatchFiles"] = silent
    async with api.http.stream("GET", WATCH) as reply:
        lines = reply.aiter_lines()
        assert await anext(lines) == ": keep-alive"
        await begun.wait()
    await asyncio.wait_for(ended.wait(), 60)


async def test_a_failed_download_cannot_look_complete(api):
    part = file_pb2.ReadFileResponse(data=b"half")
    api.one.script["ReadFile"] = stream(part)
    assert (await api.http.get(CONTENT)).content == b"half"
    api.one.script["ReadFile"] = stream(part, LOST)
    with pytest.raises(httpx.RemoteProtocolError):
        await api.http.get(CONTENT)


async def test_a_client_that_does_not_read_holds_a_download_back(api):
    sent = 0

    async def plenty(request):
        nonlocal sent
        while sent < 200:
            sent += 1
            yield file_pb2.ReadFileResponse(data=bytes(MIB))

    api.one.script["ReadFile"] = plenty
    async with api.http.stream("GET", CONTENT):
        assert await settled(lambda: sent) < 50


async def test_a_worker_that_does_not_read_holds_an_upload_back(api):
    sent, go_on = 0, asyncio.Event()

    async def body():
        nonlocal sent
        while sent < 200 and not go_on.is_set():
            sent += 1
            yield bytes(MIB)

    async def stalled(requests):
        await go_on.wait()
        return file_pb2.WriteFileResponse(info={"size": sum([len(r.data) async for r in requests])})

    api.one.script["WriteFile"] = stalled
    upload = asyncio.create_task(api.http.put(CONTENT, content=body()))
    assert await settled(lambda: sent) < 50
    go_on.set()
    assert int((await upload).json()["info"]["size"]) == sent * MIB


@pytest.mark.parametrize(
    "rest",
    [b"Content-Length: 10\r\n\r\nhalf", b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"],
)
async def test_an_interrupted_upload_is_never_marked_last(api, rest):
    received, begun, ended = [], asyncio.Event(), asyncio.Event()

    async def record(requests):
        try:
            async for request in requests:
                received.append((request.data, request.last))
                begun.set()
            return file_pb2.WriteFileResponse()
        finally:
            ended.set()

    api.one.script["WriteFile"] = record
    _, writer = await api.connect()
    writer.write(b"PUT %b HTTP/1.1\r\nX-API-Key: root\r\n%b" % (CONTENT.encode(), rest))
    await begun.wait()
    writer.close()
    await asyncio.wait_for(ended.wait(), 60)
    assert received == [(b"half", False)]


async def test_an_upload_that_is_refused_midway_gets_the_reason(api):
    async def fill(requests):
        await anext(requests)
        raise CaissonError(Reason.DISK_FULL, "The disk is full.")

    api.one.script["WriteFile"] = fill
    reply = await api.http.put(CONTENT, content=bytes(20 * MIB))
    assert (reply.status_code, reply.json()["reason"]) == (507, "ERROR_REASON_DISK_FULL")


async def test_every_mistake_gets_an_error_message(api):
    for method, url, body, status, reason, words in [
        ("GET", "/v1/nothing", b"", 404, "NOT_FOUND", "/openapi.json"),
        ("PUT", "/v1/sandboxes", b"", 405, "NOT_FOUND", "GET, POST"),
        ("POST", MKDIR, b"{", 400, "INVALID_ARGUMENT", "not JSON"),
        ("POST", MKDIR, b'{"pth": "a"}', 400, "INVALID_ARGUMENT", "Did you mean path?"),
        ("POST", MKDIR, b"{}", 400, "INVALID_ARGUMENT", "path: "),
        ("POST", MKDIR, bytes(5 * MIB), 413, "LIMIT_EXCEEDED", "4 MiB"),
        ("GET", "/v1/sandboxes/a%2Fb/processes", b"", 404, "SANDBOX_NOT_FOUND", "No such"),
    ]:
        reply = await api.http.request(method, url, content=body)
        assert (reply.status_code, reply.json()["reason"]) == (status, f"ERROR_REASON_{reason}")
        assert words in reply.json()["message"]
    form = await api.http.put(CONTENT, files={"file": b"content"})
    assert form.status_code == 400 and "not a form" in form.text
    assert not api.one.calls


async def test_a_crash_gives_the_trace_id_and_nothing_else(api):
    api.one.script["WatchFiles"] = stream(RuntimeError("private"))
    trace_id = "0af7651916cd43dd8448eb211c80319c"
    reply = await api.http.get(WATCH, headers={"traceparent": f"00-{trace_id}-b7ad6b7169203331-01"})
    assert (reply.status_code, reply.headers["x-trace-id"]) == (500, trace_id)
    assert trace_id in reply.text
    assert "private" not in reply.text


async def test_an_endless_header_is_cut_off(api):
    _, writer = await api.connect()
    writer.write(b"GET /healthz HTTP/1.1\r\nX-Long: ")
    with pytest.raises(ConnectionError):
        for _ in range(64):
            writer.write(b"a" * MIB)
            await writer.drain()
    with suppress(ConnectionError):
        writer.close()
    assert (await api.http.get("/healthz", headers={"x-long": "a" * 60000})).is_success


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 5\r\n\r\nwhole",
        b"Transfer-Encoding: chunked\r\n\r\n5\r\nwhole\r\n0\r\n\r\n",
    ],
)
async def test_an_offer_of_http_2_costs_no_body(api, rest, step):
    async def echo(requests):
        data = b"".join([request.data async for request in requests])
        return file_pb2.WriteFileResponse(info={"path": data.decode()})

    api.one.script["WriteFile"] = echo
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    request = b"PUT %b HTTP/1.1\r\nX-API-Key: root\r\n%b%b" % (CONTENT.encode(), offer, rest)
    reader, writer = await api.connect()
    for _ in range(2):
        for start in range(0, len(request), step):
            writer.write(request[start : start + step])
            await asyncio.sleep(0)
        assert b'"path": "whole"' in await reader.readuntil(b"}}")
    writer.close()


@pytest.fixture
def short_idle_time(monkeypatch):
    monkeypatch.setattr(server, "IDLE_SECONDS", 1)


async def test_a_head_cannot_take_for_ever_but_a_call_can(short_idle_time, api):
    closed = asyncio.Event()

    async def outlast(request):
        await closed.wait()
        return file_pb2.MakeFolderResponse()

    api.one.script["MakeFolder"] = outlast
    (patient, caller), (silent, _), (slow, trickle) = [await api.connect() for _ in range(3)]
    caller.write(b"POST %b HTTP/1.1\r\nX-API-Key: root\r\n" % MKDIR.encode())
    caller.write(b'Content-Length: 12\r\n\r\n{"path":"a"}')
    trickle.write(b"GET /healthz HTTP/1.1\r\nX-Slow: ")
    async with asyncio.timeout(60):
        while not (slow.at_eof() or slow.exception()):
            trickle.write(b"a")
            await asyncio.sleep(0.1)
        assert await silent.read() == b""
    closed.set()
    assert b" 200 " in await patient.readline()
