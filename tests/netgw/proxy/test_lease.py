import asyncio
from types import SimpleNamespace

from caisson_lib.cluster.lease import uptime
from caisson_netgw.proxy.servicer import ProxyServicer
from caisson_proto.netgw.v1.proxy_pb2 import SetLeaseRequest


async def test_a_proxy_halts_by_itself_when_the_lease_lapses():
    proxy, changes = ProxyServicer(None), asyncio.Queue()
    proxy._servers["box"] = SimpleNamespace(set_halted=lambda h: changes.put_nowait((h, uptime())))
    for seconds in (0.2, 0.4):
        proxy.SetLease(SetLeaseRequest(until=(until := uptime() + seconds)))
    halted, when = await changes.get()
    assert halted and when >= until
    proxy.SetLease(SetLeaseRequest(until=uptime() + 600))
    assert changes.get_nowait()[0] is False
