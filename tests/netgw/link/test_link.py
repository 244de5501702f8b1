import asyncio
import os
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc.serve import service_of
from caisson_netgw.link.calls import Link, handler
from caisson_netgw.link.frames import MAX_BODY, BadFrame, Frame, Kind, take_frame
from caisson_proto.netgw.v1 import broker_pb2 as pb
from caisson_proto.netgw.v1.broker_pb2_grpc import BrokerServiceStub

METHODS = service_of(pb).methods_by_name
FRAMES = st.builds(
    Frame,
    st.integers(0, 2**64 - 1),
    st.sampled_from(Kind),
    st.binary(),
    st.binary(max_size=255),
    st.integers(0, 3),
)


@given(st.lists(FRAMES), st.integers(1, 40))
def test_frames_come_whole_however_they_are_cut(frames, step):
    data, buffer, taken = b"".join(frame.encode() for frame in frames), bytearray(), []
    for start in range(0, len(data), step):
        buffer += data[start : start + step]
        taken += iter(lambda: take_frame(buffer), None)  # noqa: B023
    assert taken == frames and not buffer


def test_too_large_a_frame_is_refused_from_its_header():
    with pytest.raises(BadFrame):
        take_frame(bytearray(Frame(0, Kind.CALL, bytes(MAX_BODY + 1)).encode()[:15]))


def linked(*, trusts_server=True, **methods):
    ours, theirs = socket.socketpair()
    client, server = Link(ours, trusts_peer=trusts_server), Link(theirs, trusts_peer=False)
    server.handlers = dict(handler(METHODS[name], run) for name, run in methods.items())
    return BrokerServiceStub(client.channel), server


def connect(request):
    descriptor = os.memfd_create("port")
    os.pwrite(descriptor, b"%d" % request.port, 0)
    return pb.ConnectResponse(descriptors=[descriptor])


async def test_each_descriptor_reaches_its_own_call_among_large_messages():
    before = len(os.listdir("/proc/self/fd"))
    stub, server = linked(
        Connect=connect, AskResolver=lambda request: pb.AskResolverResponse(answer=request.query)
    )
    large, calls, echoes = os.urandom(700_000), [], []
    for port in range(600):
        calls.append(stub.Connect(pb.ConnectRequest(port=port)))
        if port % 50 == 0:
            echoes.append(stub.AskResolver(pb.AskResolverRequest(query=large)))
    calls[7].cancel()
    for port, call in enumerate(calls):
        if port != 7:
            with open((await call).descriptors[0], "rb") as file:
                assert int(file.read()) == port
    assert {(await echo).answer for echo in echoes} == {large}
    server.close()
    with pytest.raises(CaissonError, match="has ended"):
        await stub.Connect(pb.ConnectRequest())
    assert len(os.listdir("/proc/self/fd")) == before


async def test_an_untrusted_peer_can_give_no_descriptor():
    stub, _ = linked(Connect=connect, trusts_server=False)
    with pytest.raises(CaissonError, match="has ended"):
        await stub.Connect(pb.ConnectRequest())


async def test_errors_and_cancellation_cross_the_link():
    cancelled = asyncio.Event()

    async def wait(_):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    def refuse(_):
        raise CaissonError(Reason.QUOTA_EXCEEDED, "Full.")

    stub, server = linked(Record=wait, RecallName=refuse)
    for call, reason in [
        (stub.RecallName(pb.RecallNameRequest()), Reason.QUOTA_EXCEEDED),
        (stub.Connect(pb.ConnectRequest()), Reason.PERMISSION_DENIED),
        (stub.Record(pb.RecordRequest(), timeout=0.05), Reason.DEADLINE_EXCEEDED),
    ]:
        with pytest.raises(CaissonError) as raised:
            await call
        assert raised.value.reason == reason
    await cancelled.wait()
    server.close()


@pytest.mark.parametrize("kind", [Kind.CALL, 9])
async def test_a_malformed_frame_ends_the_link(kind):
    ours, theirs = socket.socketpair()
    link = Link(theirs, trusts_peer=False)
    link.handlers = dict([known := handler(METHODS["Connect"], connect)])
    with ours:
        ours.send(Frame(0, kind, b"\xff", known[0]).encode())
        await link.closed.wait()
        assert ours.recv(1) == b""


async def test_large_calls_that_are_slow_hold_up_no_other():
    """The broker kills a proxy whose answers it has not read."""
    released = asyncio.Event()

    async def store(request):
        await released.wait()
        return pb.AskResolverResponse(answer=b"%d" % request.index)

    stub, server = linked(AskResolver=store, CountResolvers=lambda _: pb.CountResolversResponse())
    data = bytes(512 << 10)
    slow = [stub.AskResolver(pb.AskResolverRequest(index=i, query=data)) for i in range(140)]
    for place in (0, 100):
        slow[place].cancel()
    await asyncio.sleep(0)
    await stub.CountResolvers(pb.CountResolversRequest(), timeout=20)
    released.set()
    for index, call in enumerate(slow):
        assert call.cancelled() or (await call).answer == b"%d" % index
    server.close()
