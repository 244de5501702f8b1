"""Checkpoints of real VMs."""

import time

import pytest

from tests.support.size import only_full
from tests.system.lifecycle.host import checkpointed, kinds, mark, marks, reaches
from tests.system.lifecycle.ledger import PATIENCE, keep_a_ledger

pytestmark = only_full


@pytest.mark.timeout(PATIENCE)
def test_each_recovery_agrees_with_a_ledger(host):
    keep_a_ledger(host)


def test_checkpoints_fail_no_command_and_keep_no_sandbox_awake(host):
    box = host.create(checkpoint_every=1)
    counting = box.processes.start("for n in $(seq 50); do echo $n; sleep 0.1; done")
    times = set()
    while len(times) < 4:
        assert {mark(box)} == marks(box)
        times.add(box.refresh().checkpoint_time)
    assert counting.wait().stdout.split() == [str(n) for n in range(1, 51)]
    box.set_timers(idle_pause=5)
    reaches(box, "paused")
    assert kinds(box) == ["created", "updated", "paused"]


def test_a_sandbox_that_does_nothing_stores_nothing(host):
    box = host.create(checkpoint_every=1)
    deadline, stored = time.monotonic() + 90, []
    while len(stored) < 4 or stored[-4] != stored[-1]:
        assert time.monotonic() < deadline, "each checkpoint stores a new object"
        checkpointed(box)
        stored.append(host.objects())


def test_a_guest_that_powers_off_stays_lost(host):
    box = host.create(checkpoint_every=1)
    checkpointed(box)
    box.processes.start("sleep 0.5; echo o > /proc/sysrq-trigger", user="root")
    reaches(box, "lost")
    assert "meant to stop" in box.info.state_reason and not box.info.recovering
