"""A real guest does no more than its limits allow in the time taken, on this host's driver.

A slow machine does less, so it cannot fail these. Each control is tried until it does more.
"""

import time
from contextlib import ExitStack

import pytest

from caisson_vmm.host import layout
from tests.support.guest import MIB, Guest
from tests.support.installation import wait_for
from tests.support.size import only_full
from tests.support.worker import Worker

DISK_MIB, OPERATIONS, NETWORK_MIB = 4, 100, 1
WRITE = "dd if=/dev/zero of={} bs={} count={} oflag=direct conv=notrunc"


class Limited:
    def __init__(self, worker, stack):
        self.worker, self._stack, self._set = worker, stack, {}
        self.set_limits()
        worker.prepare()
        worker.call("FormatVolume", revision_id="limited", size_mib=128)
        self.first = self.start(volumes=[{"path": "/data", "revision_id": "limited"}])
        driver = layout.read_record(worker.folder(self.first)).spec.platform.driver
        # What a drive may do at once. Firecracker's buckets also fill when shares change.
        self._burst_mib = 5 if driver == "firecracker" else 1

    def set_limits(self, disk=0, operations=0, network=0):
        """Restarts the services whose settings change. Their VMs run on."""
        installation = self.worker.installation
        for service, table in {
            "netgw": {"max_mib_per_second_per_sandbox": network},
            "vmm": {"disk_mib_per_second": disk, "disk_operations_per_second": operations},
        }.items():
            if table != self._set.get(service):
                self._set[service] = table
                installation.configure({service: table})
                installation.kill(service)
                installation.wait_ready(service)

    def start(self, **fields):
        return self._stack.enter_context(self.worker.machine(**fields))

    def seconds(self, ref, script):
        began = time.monotonic()
        self.worker.run(ref, script, user="root")
        return time.monotonic() - began

    def exceeds_bandwidth(self, ref, files=("/var/a",), times=1):
        mib = (5 + 2 * self._burst_mib * len(files)) * times
        jobs = "".join(
            f"{WRITE.format(f, '512k', 2 * mib)} & p{n}=$!; " for n, f in enumerate(files)
        )
        script = jobs + " && ".join(f"wait $p{n}" for n in range(len(files)))
        return (mib - self._burst_mib) * len(files) > DISK_MIB * self.seconds(ref, script)

    def exceeds_on_template(self, ref, times=1):
        mib = (5 + self._burst_mib) * times
        script = f"dd if=/dev/vdb of=/dev/null bs=512k count={2 * mib} iflag=direct"
        return mib - self._burst_mib > DISK_MIB * self.seconds(ref, script)

    def exceeds_operations(self, ref, times=1):
        seconds = self.seconds(ref, WRITE.format("/var/a", "4k", 150 * times))
        return 150 * times > OPERATIONS * (seconds + 0.2)

    def exceeds_network(self, ref, times=1):
        """To the guest, and from it. Files go through the agent, whose connection counts too."""
        guest, data = Guest(self.worker, ref), bytes(3 * MIB * times)
        began = time.monotonic()
        guest.write("/dev/shm/moved", data)
        between = time.monotonic()
        assert guest.read("/dev/shm/moved") == data
        taken = (between - began, time.monotonic() - between)
        return [len(data) > NETWORK_MIB * MIB * (seconds + 1.25) for seconds in taken]


@pytest.fixture(scope="module")
def limited(installation):
    with Worker(installation) as worker, ExitStack() as stack:
        limited = Limited(worker, stack)
        yield limited
        # For any tests that follow on this installation.
        limited.set_limits()


def control(exceeds):
    wait_for(exceeds, "the control: more than the limit", 120)


def test_limits_hold_after_a_restart_a_snapshot_a_restore_a_claim_and_a_pause(limited):
    worker, first, both = limited.worker, limited.first, ("/var/a", "/data/a")
    control(lambda: limited.exceeds_bandwidth(first, both, times=2))
    control(lambda: limited.exceeds_on_template(first, times=4))
    control(lambda: all(limited.exceeds_network(first, times=4)))
    # Like a snapshot of an earlier release, it has no limits in it.
    unlimited = worker.snapshot(limited.start())

    limited.set_limits(disk=DISK_MIB, network=NETWORK_MIB)
    assert not any(limited.exceeds_network(first))
    assert not limited.exceeds_bandwidth(first, both)
    restored = limited.start(snapshot_id=unlimited)
    assert not limited.exceeds_bandwidth(restored)
    worker.snapshot(restored)
    assert not limited.exceeds_bandwidth(restored)
    warm = limited.start(binding=None)
    worker.call("BindMachine", machine=warm, binding={})
    assert not limited.exceeds_on_template(warm)
    assert not any(limited.exceeds_network(warm))
    worker.call("PauseMachine", machine=warm)
    worker.call("UnpauseMachine", machine=warm)
    assert not limited.exceeds_bandwidth(warm)


def test_operations_are_limited_and_a_snapshots_limits_are_not_kept(limited):
    limited.set_limits(disk=DISK_MIB, network=NETWORK_MIB)
    snapshot = limited.worker.snapshot(limited.start())
    limited.set_limits(operations=OPERATIONS, network=NETWORK_MIB)
    assert not limited.exceeds_operations(limited.start(snapshot_id=snapshot))
    limited.set_limits()
    restored = limited.start(snapshot_id=snapshot)
    control(lambda: limited.exceeds_operations(restored, times=8))
    control(lambda: limited.exceeds_on_template(restored, times=4))


@only_full
def test_a_save_has_a_cache_that_the_limit_would_not_let_out_in_time(limited):
    save_a_large_cache(limited)


def save_a_large_cache(limited):
    """At the limit, 12,000 pages that lie apart take 120 s. This guest has 92 s to flush."""
    limited.set_limits(operations=OPERATIONS)
    ref = limited.start()
    scatter = (
        "open F, '+<', '/var/a' or die; "
        "sysseek(F, $_ * 8192, 0), syswrite(F, 'x' x 4096) for 0..11999"
    )
    keep = "cd /proc/sys/vm; echo 80 | tee dirty_ratio dirty_background_ratio"
    limited.seconds(ref, f"{keep}; echo 0 > dirty_writeback_centisecs; fallocate -l 96M /var/a")
    limited.worker.run(ref, 'perl -e "$S"', user="root", env={"S": scatter})
    cold = limited.start(snapshot_id=limited.worker.snapshot(ref), cold=True)
    limited.set_limits()
    assert limited.worker.run(cold, "tr -cd x < /var/a | wc -c").stdout == f"{12000 * 4096}\n"
