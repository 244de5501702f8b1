import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.guest.v1.agent_pb2 import DropCacheResponse
from caisson_proto.vmm.v1.storage_pb2 import MachineRecord
from caisson_vmm.machines.activity import CallActivity, GuestCall
from caisson_vmm.machines.control import PAUSED, RUNNING
from caisson_vmm.machines.page_cache import drop_page_cache
from caisson_vmm.model.idle import CallKind
from caisson_vmm.model.page_cache import drop_is_due


def drops(gaps, after):
    """For each gap between two uses, how long the guest had been idle at each drop."""
    found, now, dropped_at = [], 0, -math.inf
    for gap in gaps:
        found.append([])
        for idle in range(gap):
            now += 1
            if drop_is_due(idle, now - dropped_at, after):
                dropped_at = now
                found[-1].append(idle)
    return found


@given(st.lists(st.integers(1, 300), max_size=6), st.integers(1, 40))
def test_the_cache_is_dropped_once_a_guest_is_idle_and_then_seldom(gaps, after):
    assert drops(gaps, after) == [list(range(after, gap, 4 * after)) for gap in gaps]
    assert not any(drops(gaps, 0))


class Liar:
    """A machine of 256 MiB whose guest always says that it has more to drop."""

    def __init__(self, state=RUNNING, cpus_run=True, stopping=False, error=None):
        self.state, self.error, self.calls = state, error, 0
        self.control = SimpleNamespace(cpus_run=cpus_run, stopping=stopping)
        self.record = MachineRecord(spec={"shape": {"memory_mib": 256}})
        self.activity, self.agent = CallActivity(), self

    async def call(self, _):
        self.calls += 1
        if self.error:
            raise self.error
        return DropCacheResponse(dropped_bytes=2**64 - 1)


@pytest.mark.parametrize(
    ("fields", "calls"),
    [
        ({}, 8),
        ({"error": CaissonError(Reason.GUEST_FAULT, "No such method.")}, 1),
        ({"state": PAUSED}, 0),
        ({"cpus_run": False}, 0),
        ({"stopping": True}, 0),
    ],
)
async def test_only_a_guest_that_runs_is_asked_and_for_no_more_than_its_memory(fields, calls):
    machine = Liar(**fields)
    machine.activity.may_have_changed = False
    await drop_page_cache(machine)
    assert (machine.calls, machine.activity.may_have_changed) == (calls, False)


async def test_a_guest_that_is_in_use_is_not_asked():
    machine = Liar()
    with machine.activity.during(GuestCall(CallKind.WAIT)):
        await drop_page_cache(machine)
    assert not machine.calls
