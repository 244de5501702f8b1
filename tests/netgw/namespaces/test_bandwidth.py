"""Real TCP between two namespaces, over a link that has the tap's name and its limit."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from caisson_bench.harness.namespaces import new_namespace
from caisson_lib.base.guest_network import AGENT_PORT, GATEWAY_ADDRESS, GUEST_ADDRESS, TAP
from caisson_netgw.namespaces.bandwidth import BURST_BYTES, TABLE, limit_bandwidth
from tests.support.gateway import PATIENCE
from tests.support.installation import wait_for

pytestmark = pytest.mark.root

MIB = 1 << 20
LIMIT_MIB = 2


class Link:
    def __init__(self, gateway, guest):
        self.gateway, self.guest = gateway, guest
        gateway.connect(TAP, guest, "eth0")
        gateway.ip(f"address add {GATEWAY_ADDRESS}/30 dev {TAP}")
        guest.ip(f"address add {GUEST_ADDRESS}/30 dev eth0")

    def limit(self, mib_per_second):
        with self.gateway.entered():
            limit_bandwidth(mib_per_second)

    @contextmanager
    def ends(self, port):
        with self.guest.entered():
            listener = socket.create_server((GUEST_ADDRESS, port))
        with listener, self.gateway.entered():
            outer = socket.create_connection(listener.getsockname(), PATIENCE)
            inner, _ = listener.accept()
        with outer, inner:
            inner.settimeout(PATIENCE)
            yield outer, inner

    def excess(self, port, to_guest, size):
        """How many more bytes crossed than the limit allows in the time that they took."""
        with self.ends(port) as ends, ThreadPoolExecutor() as threads:
            sender, receiver = ends if to_guest else reversed(ends)
            began, left = time.monotonic(), size
            threads.submit(sender.sendall, bytes(size))
            while left:
                data = receiver.recv(MIB)
                assert data
                left -= len(data)
            return size - LIMIT_MIB * MIB * (time.monotonic() - began + 1) - 2 * BURST_BYTES


@pytest.fixture
def link():
    with new_namespace() as gateway, new_namespace() as guest:
        yield Link(gateway, guest)


@pytest.mark.parametrize(("port", "to_guest"), [(0, False), (AGENT_PORT, True)])
def test_a_limit_holds_until_it_is_taken_off(link, port, to_guest):
    link.limit(1000)
    link.limit(LIMIT_MIB)
    assert link.excess(port, to_guest, 4 * MIB) <= 0
    link.limit(0)
    wait_for(lambda: link.excess(port, to_guest, 4 * MIB) > 0, "the control", PATIENCE)


def test_the_agent_is_heard_when_other_traffic_has_used_up_the_limit(link):
    """The rule for other traffic is replaced by one that never has anything left."""
    link.limit(LIMIT_MIB)
    with link.ends(AGENT_PORT) as (vmm, agent), link.ends(0) as (gateway, program):
        for chain in ("from_guest", "to_guest"):
            rules = link.gateway.run("nft", "-a", f"list chain {TABLE} {chain}").splitlines()
            (handle,) = (line.split()[-1] for line in rules if "rate over" in line)
            link.gateway.run("nft", f"replace rule {TABLE} {chain} handle {handle} drop")
        program.sendall(b"lost")
        vmm.sendall(b"ping")
        agent.sendall(agent.recv(4))
        assert vmm.recv(4) == b"ping"
        gateway.setblocking(False)
        with pytest.raises(BlockingIOError):
            gateway.recv(4)


def test_rules_that_are_right_are_left_in_place(link):
    def rules_after(limit):
        link.limit(limit)
        return link.gateway.run("nft", "-a", "list", "ruleset")

    assert rules_after(5) == rules_after(5) != rules_after(6)
