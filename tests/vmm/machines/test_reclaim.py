"""Freeing space under a guest that goes on writing. It runs on either driver."""

import shutil
import time
from contextlib import contextmanager
from itertools import pairwise

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1 import machine_pb2 as pb
from caisson_vmm.host import layout
from tests.support.installation import wait_for
from tests.support.size import only_full
from tests.support.worker import Worker

pytestmark = only_full

# Each small file goes where a large one has just been deleted.
CHURN = """
head -c 256K /dev/urandom > /dev/shm/seed; cd; n=0
until [ -e enough ]; do
    n=$((n + 1))
    head -c 20M /dev/zero > large; sync; rm large; sync; sleep 0.$((n % 10))
    cp /dev/shm/seed kept$n; sync
done; touch done
"""


@pytest.fixture(scope="module")
def worker(installation):
    with Worker(installation) as worker:
        worker.prepare()
        yield worker


@contextmanager
def reserve_of(worker, times_what_is_free):
    """Makes the disk short of space, without filling it."""
    usual = worker.installation.settings.vmm.disk_reserve_mib

    def restart(mib):
        worker.installation.configure({"vmm": {"disk_reserve_mib": mib}})
        worker.installation.kill("vmm")
        worker.installation.wait_ready("vmm")

    restart(int(shutil.disk_usage(worker.home.path).free * times_what_is_free) >> 20)
    try:
        yield
    finally:
        worker.installation.configure({"vmm": {"disk_reserve_mib": usual}})


def held_mib(worker, ref):
    return (worker.folder(ref) / layout.DISK).stat().st_blocks * 512 >> 20


def test_no_block_in_use_is_freed_even_if_the_vmm_dies(worker):
    with worker.machine() as ref:
        worker.detach(ref, CHURN, 3000)
        with reserve_of(worker, 0.7):
            sizes = [0]

            def shrank_often():
                sizes.append(held_mib(worker, ref))
                time.sleep(0.1)
                return sum(old - new > 10 for old, new in pairwise(sizes)) >= 3

            wait_for(shrank_often, "space to be freed")
        worker.installation.kill("vmm")
        worker.installation.wait_ready("vmm")
        worker.run(ref, "cd; touch enough; until [ -e done ]; do sleep 0.2; done")
        worker.run(ref, "sync; echo 3 > /proc/sys/vm/drop_caches", user="root")
        worker.run(ref, "cd; for file in kept*; do cmp $file /dev/shm/seed || exit; done")


def test_a_bystander_waits_only_while_the_disk_is_all_but_full(worker):
    with worker.machine() as ref:
        worker.run(ref, "echo kept > /tmp/note")
        with reserve_of(worker, 16):
            wait_for(lambda: worker.status(ref).waits_for_disk, "the pause")
            assert worker.status(ref).state == pb.MACHINE_STATE_PAUSED
            with pytest.raises(CaissonError) as refused:
                worker.run(ref, "true")
            assert refused.value.reason == Reason.DISK_FULL
        with reserve_of(worker, 1.5):
            wait_for(lambda: worker.status(ref).state == pb.MACHINE_STATE_RUNNING, "it to go on")
            assert worker.run(ref, "cat /tmp/note").stdout == "kept\n"
    worker.installation.kill("vmm")
    worker.installation.wait_ready("vmm")
