"""The host's channel, against the agent's server on loopback and against a hostile peer."""

import asyncio
import random
import socket
from contextlib import aclosing, asynccontextmanager, suppress

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.model import errors
from caisson_guest.rpc import wire
from caisson_guest.rpc.calls import AsyncMethod, SyncMethod
from caisson_guest.rpc.server import Server
from caisson_guest.rpc.threads import Abandoned, BlockingCall
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import error_pb2
from caisson_proto.api.v1 import file_pb2 as pb
from caisson_proto.guest.v1 import agent_pb2
from caisson_vmm.agent.channel import call_limits
from caisson_vmm.agent.channel.calls import Channel

FILES = pb.DESCRIPTOR.services_by_name["FileService"].methods_by_name
READ, WRITE, STAT, LIST = (FILES[n] for n in ("ReadFile", "WriteFile", "StatFile", "ListFiles"))
PING = agent_pb2.DESCRIPTOR.services_by_name["AgentService"].methods_by_name["Ping"]
HELLO = wire.encode_hello()
DONE = CaissonError(Reason.SANDBOX_NOT_FOUND, "done")
CHUNK = bytes(64 * 1024)


class Agent:
    def __init__(self, host_address="127.0.0.1"):
        self.sent = 0
        self.cancelled = asyncio.Event()
        self.listener = socket.create_server(("127.0.0.1", 0))
        pong = agent_pb2.PingResponse(running_processes=3)
        methods = {
            PING.full_name: SyncMethod(agent_pb2.PingRequest, lambda _: pong),
            READ.full_name: AsyncMethod(pb.ReadFileRequest, self.read_forever),
            WRITE.full_name: AsyncMethod(pb.WriteFileRequest, self.count),
        }
        self.server = Server(self.listener, host_address, methods)

    async def connect(self):
        return await Channel.open(socket.create_connection(self.listener.getsockname()))

    async def read_forever(self, request, call):
        try:
            while True:
                await call.send(pb.ReadFileResponse(data=request.path.encode() or CHUNK))
                self.sent += 1
        finally:
            self.cancelled.set()

    async def count(self, request, call):
        if request.path == "refused":
            raise errors.AgentError(errors.DISK_FULL, "full")
        size = len(request.data)
        try:
            while (payload := await call.receive()) is not None:
                size += len(pb.WriteFileRequest.FromString(payload).data)
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return pb.WriteFileResponse(info={"size": size})


class AgentWithThreads(Agent):
    """The same methods, served as the file calls are."""

    async def in_thread(self, work, request, call):
        blocking, loop = BlockingCall(call), asyncio.get_running_loop()

        def watched():
            try:
                return work(request, blocking)
            except Abandoned:
                with suppress(RuntimeError):  # The test's loop may have ended.
                    loop.call_soon_threadsafe(self.cancelled.set)
                raise

        return await blocking.run(watched)

    def read_forever(self, request, call):
        def work(request, call):
            while True:
                call.send_bytes(
                    pb.ReadFileResponse.DATA_FIELD_NUMBER, request.path.encode() or CHUNK
                )
                self.sent += 1

        return self.in_thread(work, request, call)

    def count(self, request, call):
        def work(request, call):
            if request.path == "refused":
                raise errors.AgentError(errors.DISK_FULL, "full")
            rest = map(pb.WriteFileRequest.FromString, iter(call.receive, None))
            size = len(request.data) + sum(len(each.data) for each in rest)
            return pb.WriteFileResponse(info={"size": size})

        return self.in_thread(work, request, call)


@asynccontextmanager
async def serving(kind=Agent, **options):
    agent = kind(**options)
    agent.channel = await agent.connect()
    try:
        yield agent
    finally:
        agent.channel.close(DONE)
        agent.server.close()
        agent.listener.close()
        await asyncio.sleep(0)


@pytest.fixture(params=[Agent, AgentWithThreads])
async def agent(request):
    async with serving(request.param) as agent:
        yield agent


@asynccontextmanager
async def hostile():
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    channel = await Channel.open(ours)
    with theirs:
        yield channel, theirs
        channel.close(DONE)
        await asyncio.sleep(0)


async def answered_with(data, calling):
    """What a call makes of these bytes, followed by the end of the connection."""
    async with hostile() as (channel, peer):
        call = asyncio.ensure_future(calling(channel))
        loop = asyncio.get_running_loop()
        await loop.sock_recv(peer, 1000)
        with suppress(ConnectionError):
            await loop.sock_sendall(peer, data)
            peer.shutdown(socket.SHUT_WR)
        (result,) = await asyncio.gather(call, return_exceptions=True)
        return result


async def ping(channel):
    return (await channel.call(PING, agent_pb2.PingRequest())).running_processes


def stat(channel):
    return channel.call(STAT, pb.StatFileRequest())


async def upload(channel, requests):
    return await channel.upload(WRITE, await anext(requests), requests)


async def failure(call):
    with pytest.raises(CaissonError) as caught:
        await call
    return caught.value


def message(payload=b"", stream=1):
    return wire.encode(wire.MESSAGE, stream, payload)


def end(**error):
    return wire.encode(wire.END, 1, error_pb2.Error(**error).SerializeToString())


async def test_an_unknown_method_is_a_clean_error(agent):
    error = await failure(stat(agent.channel))
    assert error.reason == Reason.WRONG_STATE and "StatFile" in error.message
    assert await ping(agent.channel) == 3


async def test_a_stalled_stream_is_bounded_blocks_no_other_and_is_cancelled(agent):
    async with aclosing(agent.channel.stream(READ, pb.ReadFileRequest())) as stalled:
        await anext(stalled)
        for _ in range(20):
            assert await ping(agent.channel) == 3
        assert agent.sent * len(CHUNK) <= wire.WINDOW + 2 * len(CHUNK)
        for _ in range(50):
            assert (await anext(stalled)).data == CHUNK
    await agent.cancelled.wait()
    assert await ping(agent.channel) == 3


async def test_an_upload_of_many_windows(agent):
    async def requests():
        for _ in range(10):
            yield pb.WriteFileRequest(data=bytes(2**20))

    assert (await upload(agent.channel, requests())).info.size == 10 * 2**20


async def test_streams_that_overfill_the_socket_stay_whole_and_end_cleanly(agent):
    """The channel would fault at a torn frame, or at one that follows its stream's END."""
    agent.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 128 * 1024)
    agent.channel.close(DONE)
    agent.channel = await agent.connect()

    async def client(seed):
        chance = random.Random(seed)
        for _ in range(10):
            text = str(seed) * chance.choice([10, 5000, 300_000])
            async with aclosing(agent.channel.stream(READ, pb.ReadFileRequest(path=text))) as read:
                for _ in range(chance.randint(1, 5)):
                    assert (await anext(read)).data == text.encode()

    await asyncio.gather(*map(client, range(6)))
    assert await ping(agent.channel) == 3


async def test_a_refused_upload_fails_without_waiting_for_its_source(agent):
    async def requests():
        yield pb.WriteFileRequest(path="refused")
        await asyncio.Event().wait()

    assert (await failure(upload(agent.channel, requests()))).reason == Reason.DISK_FULL


async def test_a_failing_source_cancels_its_upload(agent):
    async def requests():
        yield pb.WriteFileRequest()
        await ping(agent.channel)
        raise DONE

    assert await failure(upload(agent.channel, requests())) is DONE
    await agent.cancelled.wait()


async def test_a_new_connection_replaces_the_old(agent):
    old = agent.channel
    replies = old.stream(READ, pb.ReadFileRequest())
    await anext(replies)
    agent.channel = await agent.connect()
    assert await ping(agent.channel) == 3
    await agent.cancelled.wait()
    assert (await failure(ping(old))).reason == Reason.GUEST_FAULT and old.closed


async def test_the_agent_accepts_only_its_host():
    async with serving(host_address="127.0.0.2") as agent:
        assert (await failure(ping(agent.channel))).reason == Reason.GUEST_FAULT


@pytest.fixture
async def crowd(agent):
    """Streams that hold every place for ordinary calls."""
    streams = [agent.channel.stream(READ, pb.ReadFileRequest()) for _ in range(256)]
    await asyncio.gather(*map(anext, streams))
    yield streams
    for stream in streams:
        await stream.aclose()


async def test_calls_past_the_limit_wait_their_turn_and_pings_do_not(agent, crowd):
    waiting = [asyncio.ensure_future(failure(stat(agent.channel))) for _ in range(20)]
    order = []
    for call in waiting:
        call.add_done_callback(order.append)
    assert await ping(agent.channel) == await ping(agent.channel) == 3
    assert not order
    await crowd[0].aclose()
    # Only the agent knows that it lacks this method.
    assert {error.reason for error in await asyncio.gather(*waiting)} == {Reason.WRONG_STATE}
    assert order == waiting


@pytest.mark.parametrize("bound", ["MAX_WAIT_SECONDS", "MAX_WAITING"])
async def test_the_wait_for_a_slot_is_bounded(agent, crowd, monkeypatch, bound):
    monkeypatch.setattr(call_limits, bound, 0)
    refusal = await failure(stat(agent.channel))
    assert refusal.reason == Reason.LIMIT_EXCEEDED and "not begun" in refusal.message


async def test_waiting_calls_fail_as_soon_as_the_channel_closes(agent, crowd):
    waiting = asyncio.gather(*(failure(stat(agent.channel)) for _ in range(3)))
    await ping(agent.channel)
    agent.channel.close(CaissonError(Reason.WRONG_STATE, "Suspended."))
    assert [error.message for error in await waiting] == ["Suspended."] * 3


async def test_a_flood_of_tiny_messages_leaves_the_loop_its_turns(agent):
    received = 0

    async def consume():
        nonlocal received
        async for _ in agent.channel.stream(READ, pb.ReadFileRequest(path="x")):
            received += 1

    consuming = asyncio.create_task(consume())
    while received < 5000:
        before = received
        await asyncio.sleep(0)
        assert received - before <= 64
    agent.channel.close(DONE)
    assert (await failure(consuming)).reason == DONE.reason


async def test_a_guest_that_does_not_read_holds_up_its_callers():
    async with hostile() as (channel, _):
        request = pb.StatFileRequest(path="x" * 2**20)
        calls = [asyncio.create_task(channel.call(STAT, request)) for _ in range(30)]
        await asyncio.sleep(0.05)
        assert not channel.closed
        assert channel._connection._transport.get_write_buffer_size() < 2 * 2**20
    assert {(await failure(call)).reason for call in calls} == {DONE.reason}


async def test_on_a_slow_link_a_call_does_not_wait_for_uploads_that_began_before_it():
    async def endless():
        while True:
            yield pb.WriteFileRequest(data=CHUNK)

    async with hostile() as (channel, peer):
        calls = [channel.upload(WRITE, pb.WriteFileRequest(), endless()) for _ in range(32)]
        tasks = [*map(asyncio.ensure_future, calls)]
        await asyncio.sleep(0.05)
        tasks.append(asyncio.ensure_future(channel.call(PING, agent_pb2.PingRequest())))
        ahead = b""
        while PING.full_name.encode() not in ahead:
            ahead += await asyncio.get_running_loop().sock_recv(peer, len(CHUNK))
            await asyncio.sleep(0)
        channel.close(DONE)
        await asyncio.gather(*tasks, return_exceptions=True)
    assert len(ahead) < 4 * wire.WINDOW


async def test_a_well_formed_answer_is_accepted_without_its_unknown_fields():
    reply = await answered_with(HELLO + message(b"\x0a\x02\x18\x07\x78\x01") + end(), stat)
    assert reply.SerializeToString() == pb.StatFileResponse(info={"size": 7}).SerializeToString()


VIOLATIONS = {
    "no greeting": message() + end(),
    "newer version": HELLO[:-1] + b"\2" + message() + end(),
    "text": b"HTTP/1.1 200 OK\r\n\r\n",
    "second greeting": HELLO + HELLO,
    "huge frame": HELLO + message(bytes(wire.MAX_GUEST_PAYLOAD + 1)),
    "unopened stream": HELLO + message(stream=2),
    "a call of its own": HELLO + wire.encode_open(1, "x", b""),
    "unearned credit": HELLO + wire.encode(wire.CREDIT, 1, wire.WINDOW.to_bytes(4)),
    "no answer": HELLO + end(),
    "two answers": HELLO + message() * 2 + end(),
    "malformed answer": HELLO + message(b"\xff") + end(),
    "impossible time": HELLO
    + message(pb.StatFileResponse(info={"modify_time": {"seconds": 2**60}}).SerializeToString())
    + end(),
    "not resident": HELLO + end(reason=Reason.NOT_RESIDENT),
    "unauthenticated": HELLO + end(reason=Reason.UNAUTHENTICATED),
    "unknown reason": HELLO + end(reason=999),
    "huge error": HELLO + end(reason=Reason.DISK_FULL, message="x" * 10_000),
}


@pytest.mark.parametrize("violation", VIOLATIONS)
async def test_a_violation_is_a_guest_fault(violation):
    error = await answered_with(VIOLATIONS[violation], stat)
    assert error.reason == Reason.GUEST_FAULT and "broke the protocol" in error.message


async def test_overrunning_a_window_closes_the_channel():
    async def stall(channel):
        replies = channel.stream(READ, pb.ReadFileRequest())
        await anext(replies)
        while not channel.closed:
            await asyncio.sleep(0.01)
        await stat(channel)

    fitting = HELLO + message() * (wire.WINDOW // wire.MESSAGE_OVERHEAD)
    assert "closed its connection" in (await answered_with(fitting, stall)).message
    assert "window" in (await answered_with(fitting + message(), stall)).message


async def test_a_batch_of_countless_entries_is_refused():
    error = await answered_with(
        HELLO + message(b"\x0a\x00" * 100_000),
        lambda channel: anext(channel.stream(LIST, pb.ListFilesRequest())),
    )
    assert "impossible ListFilesResponse" in error.message


async def test_an_errors_message_is_short_and_printable():
    claim = end(reason=Reason.DISK_FULL, message="\x1b[2J\n\u202e" + "x" * 5000)
    error = await answered_with(HELLO + claim, stat)
    assert (error.reason, error.message) == (Reason.DISK_FULL, "?[2J??" + "x" * 994)


noise = st.binary(max_size=12)
frames = st.builds(wire.encode, st.integers(0, 7), st.sampled_from([1, 1, 1, 0, 2]), noise)
claims = st.integers(0, 30).map(lambda reason: end(reason=reason))


@given(st.lists(frames | claims | noise | st.just(message())))
def test_any_bytes_give_an_answer_or_a_harmless_error(parts):
    result = uvloop.run(answered_with(HELLO + b"".join(parts), stat))
    if not isinstance(result, pb.StatFileResponse):
        assert result.code.name not in ("UNAVAILABLE", "UNAUTHENTICATED", "INTERNAL", "UNKNOWN")
        assert result.message.isprintable()
