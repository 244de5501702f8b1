"""A hold for memory, and its release, in the middle of other steps. The VM is played here."""

import asyncio
from contextlib import nullcontext
from unittest.mock import AsyncMock, MagicMock

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.vmm.v1.storage_pb2 import MachineRecord
from caisson_vmm.machines.activity import CallActivity
from caisson_vmm.machines.control import RUNNING, RunControl
from caisson_vmm.machines.monitor import GuestMonitor

SILENCE = CaissonError(Reason.GUEST_FAULT, "It has not answered.")


class Vm:
    """Its VMM and its agent, each of which takes a moment to answer."""

    groups_drives = True

    def __init__(self):
        self.runs = True
        self.unheard = []
        self.limit_drives = AsyncMock()

    async def pause(self, _):
        self.runs = False
        await asyncio.sleep(0)

    async def resume(self, _):
        await asyncio.sleep(0)
        self.runs = True

    async def call(self, request, *_):
        await asyncio.sleep(0)
        if not self.runs:
            self.unheard.append(request)
            raise SILENCE

    refresh = call


@pytest.fixture
def vm():
    return Vm()


@pytest.fixture
def control(tmp_path, vm):
    async def request(work):
        return await work

    record = MachineRecord(state=RUNNING, spec={"shape": {"memory_mib": 256}})
    process = MagicMock(request=request, driver=vm, record=record)
    process.jail.folder = tmp_path
    process.jail.ended.is_set.return_value = False
    control = RunControl(process, vm, CallActivity(), VmmSettings(disk_reserve_mib=0))
    control.scan = AsyncMock(return_value=[])
    return control


async def test_a_save_that_begins_while_a_hold_is_under_way_still_flushes(control, vm):
    holding = asyncio.create_task(control.hold())
    await asyncio.sleep(0)
    async with control.stopped(leave_paused=False):
        assert control.flushed and not control.unanswered and not vm.runs
    await holding
    assert not vm.runs
    await control.release()
    assert vm.runs


async def test_one_that_is_held_and_released_as_it_is_unpaused_runs(control, vm):
    async def refresh(_):
        await control.hold()
        await control.release()

    await control.pause()
    vm.refresh = refresh
    await control.unpause()
    assert control.state == RUNNING and vm.runs


@pytest.mark.parametrize("adopted", [False, True])
async def test_a_release_does_not_start_one_that_is_paused(control, vm, adopted):
    await control.hold()
    await control.pause()
    if adopted:
        control = RunControl(control.process, vm, CallActivity(), VmmSettings(disk_reserve_mib=0))
        await control.recover()
    await control.release()
    assert not vm.runs


async def test_a_release_undoes_a_hold_that_the_vmm_obeyed_too_late(control, vm):
    """As when a lapsed lease has stopped its process."""
    vm.pause = AsyncMock(side_effect=SILENCE)
    with pytest.raises(CaissonError):
        await control.hold()
    vm.runs = False
    await control.release()
    assert vm.runs


async def test_one_whose_release_fails_is_still_held_and_so_is_released_again(control, vm):
    await control.hold()
    vm.resume = AsyncMock(side_effect=SILENCE)
    with pytest.raises(CaissonError):
        await control.release()
    assert control.held_since is not None
    del vm.resume
    await control.release()
    assert vm.runs and control.held_since is None


async def test_a_checkpoint_does_not_wait_for_the_answer_of_one_that_is_held(control, vm):
    await control.hold()
    control.activity.may_have_changed = False
    await GuestMonitor(control).check_for_work()
    assert control.activity.may_have_changed and not vm.unheard


@pytest.mark.parametrize("preempted", [False, True])
async def test_only_a_preemption_saves_one_that_a_hold_kept_from_flushing(control, vm, preempted):
    async def held(request, *_):
        del vm.call
        await control.hold()
        await vm.call(request)

    vm.call = held
    with nullcontext() if preempted else pytest.raises(CaissonError, match="short of memory"):
        async with control.stopped(leave_paused=False, preempted=preempted):
            assert not control.flushed
    await control.release()
    assert vm.runs
    # The hold is forgotten: a guest that is silent by itself is saved as it is.
    vm.call = AsyncMock(side_effect=SILENCE)
    async with control.stopped(leave_paused=False):
        assert control.unanswered
