import asyncio

from caisson_netgw.io import fair_share
from caisson_netgw.io.fair_share import FairShare


async def test_a_busy_sandbox_does_not_get_ahead_of_a_quiet_one(monkeypatch):
    busy, quiet, order = FairShare(), FairShare(), []
    # Each piece of work takes a millisecond.
    monkeypatch.setattr(fair_share.time, "perf_counter", lambda: len(order) / 1000)
    for number in range(200):
        busy.take_turn(lambda number=number: order.append(number))
    quiet.take_turn(lambda: order.append("quiet"))
    for _ in range(200):
        await asyncio.sleep(0)
    assert order.index("quiet") <= 6
    order.remove("quiet")
    assert order == list(range(200))


def test_larger_reads_from_hosts_stay_within_the_sandboxs_budget():
    one = FairShare()
    for connections in range(1, 129):
        one.connections = connections
        assert one.chunk <= min(one.download_chunk, fair_share.MAX_CHUNK)
        assert one.download_chunk * one.connections <= 2 << 20
