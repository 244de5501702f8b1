"""Namespaces and their rules, with no vault at all."""

import fcntl
import json
import os
import select
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dns.message
import grpc
import pytest

from caisson_bench.harness.namespaces import Namespace, new_namespace
from caisson_lib.base import guest_network
from caisson_lib.settings import Settings
from caisson_netgw.namespaces.cleanup import remove_all
from caisson_netgw.namespaces.vm_process import is_alive
from caisson_proto.netgw.v1.record_pb2 import NetworkRecord
from tests.support.gateway import PATIENCE, netgw_in
from tests.support.testbed import frames
from tests.support.testbed.ledger import eventually

pytestmark = pytest.mark.root

TUNSETIFF = 0x400454CA
ATTACH = struct.pack("16sH22x", guest_network.TAP.encode(), 0x1002)
QUERY = dns.message.make_query("api.test", "A").to_wire()
ELSEWHERE = "203.0.113.9"


@pytest.fixture(scope="module")
def netgw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("networks")
    with (
        new_namespace() as closed,
        netgw_in(closed, folder, CAISSON_TEST_FAILPOINTS=str(folder)) as netgw,
    ):
        netgw.start()
        yield netgw


@pytest.fixture
def namespace(netgw):
    yield Namespace(Path(netgw.CreateNetwork(sandbox_id="box", tap_owner=54321).namespace_path))
    netgw.DeleteNetwork(sandbox_id="box")


@contextmanager
def tap_of(namespace):
    with namespace.entered(), open("/dev/net/tun", "r+b", 0) as tap:
        fcntl.ioctl(tap, TUNSETIFF, ATTACH)
        assert eventually(
            lambda: "state DOWN" not in namespace.run("ip", "link", "show", guest_network.TAP)
        )
        yield tap


def next_packet(tap):
    assert select.select([tap], [], [], PATIENCE)[0]
    return tap.read(2048)[14:]


def counters(namespace):
    listed = json.loads(namespace.run("nft", "-j", "list", "counters"))["nftables"]
    found = {each["counter"]["name"]: each["counter"]["packets"] for each in listed[1:]}
    return {name: packets for name, packets in found.items() if packets}


def pins(netgw):
    mounts = Path("/proc/self/mounts").read_text().splitlines()
    return {line.split()[1] for line in mounts if str(netgw.home.runtime) in line}


def listed(netgw):
    return {each.sandbox_id: each.namespace_path for each in netgw.ListNetworks().networks}


def query_frame(source=guest_network.GUEST_ADDRESS, **options):
    segment = frames.udp(ELSEWHERE, 53, QUERY, source=source)
    return frames.ethernet(frames.ipv4(ELSEWHERE, 17, segment, source=source), **options)


def syn_frame():
    return frames.ethernet(frames.ipv4(ELSEWHERE, 6, frames.tcp(ELSEWHERE, (999, 443), frames.SYN)))


def test_a_namespace_has_only_its_tap_and_no_way_out(namespace):
    links = json.loads(namespace.run("ip", "-j", "address"))
    up = {e["ifname"]: [a["local"] for a in e["addr_info"]] for e in links if "UP" in e["flags"]}
    assert up == {"lo": ["127.0.0.1"], guest_network.TAP: [guest_network.GATEWAY_ADDRESS]}
    assert namespace.run("ip", "route", "get", ELSEWHERE).startswith("local ")
    assert f"{guest_network.GUEST_MAC} PERMANENT" in namespace.run("ip", "neighbour")


def test_the_taps_owner_and_no_other_user_can_attach(namespace):
    script = (
        "import fcntl, os, sys; tun = open('/dev/net/tun', 'r+b', 0); "
        f"os.setuid(int(sys.argv[1])); fcntl.ioctl(tun, {TUNSETIFF}, {ATTACH!r})"
    )
    namespace.run(sys.executable, "-c", script, "54321")
    with pytest.raises(RuntimeError, match="PermissionError"):
        namespace.run(sys.executable, "-c", script, "54322")


def test_dns_and_tcp_to_any_address_end_at_the_gateway(namespace):
    with tap_of(namespace) as tap:
        tap.write(query_frame())
        reply = next_packet(tap)
        assert socket.inet_ntoa(reply[12:16]) == ELSEWHERE
        assert dns.message.from_wire(reply[28:]).rcode() == dns.rcode.NXDOMAIN
        tap.write(syn_frame())
        assert next_packet(tap)[33] == frames.SYN | frames.ACK
    assert counters(namespace) == {}


@pytest.mark.parametrize(
    ("frame", "counter"),
    [
        (query_frame(source="169.254.100.3"), "forged_address"),
        (query_frame(source="169.254.100.3", tags=1), "forged_address"),
        (query_frame()[:6] + b"\2\0\0\0\0\x09" + query_frame()[12:], "forged_mac"),
        (frames.ethernet(frames.ipv6("fe80::2", "fe80::1", 59, b""), kind=frames.IPV6), "not_ipv4"),
        (frames.ethernet(frames.ipv4(ELSEWHERE, 17, bytes(16), fragment=0x2000)), "fragment"),
    ],
    ids=["address", "tagged-address", "mac", "ipv6", "fragment"],
)
def test_forged_frames_are_dropped_and_counted(namespace, frame, counter):
    with tap_of(namespace) as tap:
        tap.write(frame)
        tap.write(syn_frame())
        assert next_packet(tap)[9] == socket.IPPROTO_TCP
    assert counters(namespace) == {counter: 1}


def test_a_forged_mac_is_answered_once_the_rules_are_gone(namespace):
    namespace.run("nft", "delete", "table", "netdev", "caisson")
    with tap_of(namespace) as tap:
        tap.write(query_frame()[:6] + b"\2\0\0\0\0\x09" + query_frame()[12:])
        assert next_packet(tap)[9] == socket.IPPROTO_UDP


@pytest.mark.parametrize(
    "packet",
    [
        frames.ipv4(ELSEWHERE, 17, frames.udp(ELSEWHERE, 443, b"quic")),
        frames.ipv4(ELSEWHERE, 1, frames.ping(b"ping")),
    ],
    ids=["udp", "ping"],
)
def test_other_protocols_are_refused_at_once(namespace, packet):
    with tap_of(namespace) as tap:
        tap.write(frames.ethernet(packet))
        reply = next_packet(tap)
    assert (reply[9], reply[20]) == (socket.IPPROTO_ICMP, 3)
    assert counters(namespace) == {"not_tcp": 1}


def test_calls_can_race_and_repeat(netgw):
    names = [f"burst{number % 20}" for number in range(40)]
    with ThreadPoolExecutor(20) as pool:
        made = list(pool.map(lambda name: netgw.CreateNetwork(sandbox_id=name), names))
        assert dict(zip(names, (m.namespace_path for m in made), strict=True)) == listed(netgw)
        assert made[:20] == made[20:]
        assert len(set(listed(netgw).values())) == 20
        list(pool.map(lambda name: netgw.DeleteNetwork(sandbox_id=name), names))
    assert listed(netgw) == {}
    assert not any(os.path.exists(each.namespace_path) for each in made)


def test_bad_calls_are_refused_by_name(netgw):
    with pytest.raises(grpc.RpcError, match="has no network"):
        netgw.BindNetwork(sandbox_id="absent")
    with pytest.raises(grpc.RpcError, match="sandbox_id"):
        netgw.CreateNetwork(sandbox_id="../escape")
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        netgw.CreateNetwork(sandbox_id="bad", grant={"policy": {"allow": [{"host": "a b"}]}})
    assert listed(netgw) == {}


def test_a_restart_adopts_whole_networks_and_removes_half_made_ones(netgw, namespace):
    netgw.CreateNetwork(sandbox_id="doomed")
    points = [netgw.home.path / f"netgw.{name}" for name in ("create.taken", "delete.forgotten")]
    with ThreadPoolExecutor(2) as pool, tap_of(namespace) as tap:
        for point in points:
            point.touch()
        pool.submit(netgw.CreateNetwork, sandbox_id="half")
        pool.submit(netgw.DeleteNetwork, sandbox_id="doomed")
        assert eventually(lambda: not any(point.exists() for point in points))
        with netgw.killed(CAISSON_NETGW_SPARE_NAMESPACES="0"):
            tap.write(syn_frame())
            assert next_packet(tap)[33] & 0x04, "with netgw dead, the guest gets a reset"
        assert listed(netgw) == {"box": str(namespace.path)}
        assert pins(netgw) == {str(namespace.path)}
        tap.write(syn_frame())
        assert next_packet(tap)[33] == frames.SYN | frames.ACK


@contextmanager
def handed_over(netgw, name):
    """A network whose only process stands for its VM."""
    pin = Path(netgw.CreateNetwork(sandbox_id=name).namespace_path)
    with guest_network.inside(pin):
        vm = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    try:
        with vm:
            netgw.HandOverNetwork(sandbox_id=name, pid=vm.pid)
            yield vm
    finally:
        netgw.DeleteNetwork(sandbox_id=name)


def test_running_sandboxes_add_no_mount_and_outlive_netgw(netgw):
    with ExitStack() as stack:
        vms = [stack.enter_context(handed_over(netgw, f"held{each}")) for each in range(30)]
        assert len(pins(netgw)) <= Settings(home=netgw.home).netgw.spare_namespaces
        netgw.HandOverNetwork(sandbox_id="held1", pid=vms[1].pid)
        netgw.BindNetwork(sandbox_id="held1")
        with tap_of(Namespace(Path(listed(netgw)["held1"]))) as tap:
            with netgw.killed(CAISSON_NETGW_SPARE_NAMESPACES="0"):
                vms[0].communicate()
            assert not pins(netgw)
            assert set(listed(netgw)) == {f"held{each}" for each in range(1, 30)}
            tap.write(syn_frame())
            assert next_packet(tap)[33] == frames.SYN | frames.ACK


def test_a_process_outside_the_namespace_cannot_hold_it(netgw, namespace):
    for pid in (os.getpid(), 1 << 30):
        netgw.HandOverNetwork(sandbox_id="box", pid=pid)
        assert listed(netgw) == {"box": str(namespace.path)}
        assert str(namespace.path) in pins(netgw)


@pytest.mark.parametrize("field", ["start_time", "inode"])
def test_another_process_with_the_vms_pid_is_not_taken_for_it(netgw, field):
    with handed_over(netgw, "reused"):
        path = netgw.home.runtime / "netgw/networks/reused"
        process = NetworkRecord.FromString(path.read_bytes()).process
        assert is_alive(process)
        setattr(process, field, getattr(process, field) + 1)
        assert not is_alive(process)


def test_a_sandboxs_next_vm_gets_a_network_although_the_last_was_not_deleted(netgw):
    with handed_over(netgw, "again") as vm:
        vm.communicate()
        assert netgw.CreateNetwork(sandbox_id="again").namespace_path in pins(netgw)


def test_a_crash_in_a_hand_over_leaves_no_mount(netgw):
    point = netgw.home.path / "netgw.hand_over.recorded"
    pin = netgw.CreateNetwork(sandbox_id="midway").namespace_path
    with guest_network.inside(pin):
        vm = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    with vm, ThreadPoolExecutor(1) as pool:
        point.touch()
        pool.submit(netgw.HandOverNetwork, sandbox_id="midway", pid=vm.pid)
        assert eventually(lambda: not point.exists())
        with netgw.killed():
            assert pin in pins(netgw)
        assert listed(netgw) == {"midway": f"/proc/{vm.pid}/ns/net"}
        assert pin not in pins(netgw)
    netgw.DeleteNetwork(sandbox_id="midway")


def test_remove_all_leaves_nothing(tmp_path):
    with new_namespace() as closed, netgw_in(closed, tmp_path) as netgw:
        netgw.start()
        netgw.CreateNetwork(sandbox_id="box")
        netgw.process.terminate()
        assert netgw.process.wait(PATIENCE) == 0
        assert len(pins(netgw)) == 1
        remove_all(Settings(home=netgw.home))
        assert not pins(netgw)
        assert not (netgw.home.runtime / "netgw").exists()
