"""Which proxy serves a sandbox, and what its end costs."""

import os
import signal
import socket
import sys
from pathlib import Path

import dns.update
import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_bench.harness.process_tree import family
from caisson_lib.base.guest_network import GATEWAY_ADDRESS
from caisson_netgw.broker.placement import choose_proxy
from tests.support.gateway import receive, remainder
from tests.support.size import only_full
from tests.support.testbed.ledger import eventually

GET = b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n"


def greet(connection):
    connection.sendall(GET)
    receive(connection, b"hello from api.test")
    return connection


@given(st.integers(1, 300), st.integers(1, 64))
def test_proxies_grow_as_the_square_root_of_sandboxes(sandboxes, most):
    loads = []
    for _ in range(sandboxes):
        if (chosen := choose_proxy(loads, most)) is None:
            loads.append(1)
        else:
            assert loads[chosen] == min(loads)
            loads[chosen] += 1
    assert len(loads) == min(most, next(n for n in range(99) if n * n >= sandboxes))


def test_a_spare_proxy_is_used_before_another_is_started():
    assert choose_proxy([9, 0], most=8) == 1


def test_a_tenant_gets_several_proxies_and_shares_none(guest):
    ours = [guest("api.test", scope=scope) for scope in ("acme", "acme/a", "acme/b")]
    other = guest("api.test", scope="acme-corp")
    assert len({box.proxy_pid() for box in ours}) == 2
    assert other.proxy_pid() not in {box.proxy_pid() for box in ours}


def test_few_proxies_outlast_their_sandboxes(rig, guest):
    boxes = [guest("api.test") for _ in range(7)]
    pids = [box.proxy_pid() for box in boxes]
    for box in boxes:
        rig.netgw.DeleteNetwork(sandbox_id=box.id)
    assert eventually(lambda: [pid for pid in pids if not has_ended(pid)] == pids[-4:])


def test_a_sandbox_with_no_network_has_no_proxy_until_it_sends(guest):
    box = guest()
    assert box.proxies() == []
    assert not box.query("api.test").answer
    assert len(box.proxies()) == 1


def test_a_pooled_vms_proxy_ends_before_a_tenant_has_the_vm(rig, guest):
    pooled, other = guest(bound=False), guest(bound=False)
    first = pooled.proxy_pid()
    assert first != other.proxy_pid()
    pooled.set_policy("api.test")
    assert first not in family(rig.netgw.process.pid)
    assert pooled.curl("https://api.test/") == b"hello from api.test"


def test_a_proxys_death_ends_only_its_own_connections(guest):
    box, beside = (guest("api.test", scope="mortal") for _ in range(2))
    other = guest("api.test", secret="api.test")
    ended, *spared = [greet(each.tls("api.test")) for each in (box, beside, other)]
    box.curl("https://api.test/before")
    os.kill(box.proxy_pid(), signal.SIGKILL)
    assert remainder(ended) == b""
    for connection in spared:
        greet(connection).close()
    assert box.curl("https://api.test/after") == b"hello from api.test"
    box.recorded(path="/after")
    assert box.records(path="/before")


def test_a_policy_set_while_the_proxy_is_dead_holds_in_the_next(guest):
    box = guest("api.test")
    os.kill(box.proxy_pid(), signal.SIGKILL)
    box.set_policy("notes.test")
    assert not box.query("api.test").answer
    assert box.query("notes.test").answer


@only_full
def test_a_proxy_that_does_not_take_a_new_policy_is_killed(rig, guest):
    box = guest("api.test")
    connection, pid = greet(box.tls("api.test")), box.proxy_pid()
    os.kill(pid, signal.SIGSTOP)
    box.set_policy()
    assert pid not in family(rig.netgw.process.pid)
    assert remainder(connection) == b""


@only_full
def test_a_proxy_that_resolves_for_the_vmm_is_replaced_if_it_hangs(rig):
    with rig.netgw.killed():
        pass
    addresses = rig.netgw.ResolveHost(host="api.test").addresses
    os.kill(family(rig.netgw.process.pid)[-1], signal.SIGSTOP)
    with pytest.raises(grpc.RpcError, match="has ended"):
        rig.netgw.ResolveHost(host="api.test")
    assert rig.netgw.ResolveHost(host="api.test").addresses == addresses


def test_a_dns_update_needs_no_module_that_a_proxy_lacks(guest):
    box = guest("api.test")
    with box.namespace.entered(), socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(dns.update.UpdateMessage("api.test").to_wire(), (GATEWAY_ADDRESS, 53))
    box.recorded(rule="strict-dns")


@only_full
def test_netgw_does_not_start_where_no_proxy_could_be_confined(rig):
    command = ["setpriv", "--bounding-set=-sys_chroot", sys.executable, "-m", "caisson_netgw"]
    with rig.netgw.killed(), pytest.raises(AssertionError, match="cannot be confined"):
        try:
            rig.netgw.start(command)
        finally:
            rig.netgw.kill()


def test_proxies_come_back_after_the_fork_server_dies(rig, guest):
    box = guest("api.test")
    pid = box.proxy_pid()
    os.kill(family(rig.netgw.process.pid)[1], signal.SIGKILL)
    assert eventually(lambda: has_ended(pid))
    assert box.curl("https://api.test/") == b"hello from api.test"


def test_no_proxy_outlives_netgw_even_if_it_hangs(rig, guest):
    box = guest("api.test")
    os.kill(pid := box.proxy_pid(), signal.SIGSTOP)
    with rig.netgw.killed():
        assert eventually(lambda: has_ended(pid))
    assert box.curl("https://api.test/") == b"hello from api.test"


@pytest.mark.parametrize(
    ("setting", "value"), [("UPSTREAM_CA", "/dev/null"), ("HOSTS", '{"a b" = "192.0.2.1"}')]
)
def test_a_setting_that_proxies_cannot_use_stops_netgw(rig, setting, value):
    with (
        rig.netgw.killed(),
        pytest.raises(AssertionError, match=f"setting netgw.{setting.lower()}"),
    ):
        rig.netgw.start(**{f"CAISSON_NETGW_{setting}": value})


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True
