import asyncio
import socket

from caisson_bench.harness.namespaces import new_namespace
from caisson_lib.settings.netgw import NetgwSettings
from caisson_netgw.broker.outside import Outside, nameservers_in


def test_resolv_conf_is_read_as_people_write_it():
    text = (
        "# nameserver 192.0.2.9\r\n\r\nsearch corp\r\nnameserver\t192.0.2.1 # first\r\n"
        "  nameserver fe80::1%eth0\nnameserver bad\nnameserver\noptions ndots:5"
    )
    assert nameservers_in(text) == [("192.0.2.1", 53), ("fe80::1%eth0", 53)]


def test_a_resolver_may_have_a_link_local_address(needs_root):
    async def ask(server):
        outside = Outside(NetgwSettings(resolvers=("fe80::1%lo",)))
        answer = asyncio.create_task(outside.ask_resolver(0, b"query", tcp=False))
        heard = asyncio.create_task(asyncio.get_running_loop().sock_recvfrom(server, 9))
        heard.add_done_callback(lambda _: server.sendto(b"answer", heard.result()[1]))
        return await answer

    with new_namespace() as worker:
        worker.ip("address add fe80::1/64 dev lo nodad")
        with worker.entered(), socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as server:
            server.setblocking(False)
            server.bind(("::", 53))
            assert asyncio.run(ask(server)) == b"answer"
