"""What the vmm tells the scheduler about a checkpoint of a real VM."""

import secrets
import time

import pytest

from tests.support.installation import wait_for
from tests.support.size import only_full
from tests.support.worker import Worker

pytestmark = only_full


@pytest.fixture(scope="module")
def worker(installation):
    with Worker(installation) as worker:
        worker.prepare()
        yield worker


def checkpoint(worker, ref):
    name = secrets.token_hex(8)
    return worker.call("SnapshotMachine", machine=ref, snapshot_id=name, only_if_changed=True)


def test_the_least_work_in_memory_is_a_change(worker):
    with worker.machine() as ref:
        wait_for(lambda: checkpoint(worker, ref).unchanged, "a skip of an empty sandbox")
        worker.detach(ref, "exec perl -e '$n++ until select undef, undef, undef, 0.5'", 600)
        for _ in range(5):
            time.sleep(0.6)
            assert not checkpoint(worker, ref).unchanged
        worker.call("PauseMachine", machine=ref)
        assert not checkpoint(worker, ref).unchanged
        wait_for(lambda: checkpoint(worker, ref).unchanged, "a skip of a paused sandbox")


@pytest.mark.slow
def test_a_hung_guest_is_reported(worker):
    with worker.machine() as ref:
        assert not checkpoint(worker, ref).unanswered
        worker.detach(ref, "sleep 1; echo 1 | sudo tee /sys/fs/cgroup/agent/cgroup.freeze", 600)
        wait_for(lambda: checkpoint(worker, ref).unanswered, "the hang")
