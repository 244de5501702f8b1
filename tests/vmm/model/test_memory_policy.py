from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.model.memory_policy import ALLOWANCE_MIB, VmMemory, pressure_of
from caisson_vmm.model.resources import capacity_report

HOST = 65536
OFFER = capacity_report(VmmSettings(memory_mib=2048), 2, HOST, 128)
VMS = st.lists(
    st.builds(VmMemory, st.sampled_from([128, 512]), st.integers(0, 640), st.booleans()),
    max_size=20,
)
AVAILABLE = st.integers(0, HOST)


def pressure(vms, available=HOST):
    return pressure_of(vms, OFFER, HOST, available)


def test_vms_that_fit_when_full_are_left_alone_whatever_their_vmms_take():
    full = [VmMemory(512, 640)] * 4
    assert not pressure(full).shortfall and not pressure(full).must_hold(full[0], 500, False)
    crowded = pressure([*full, VmMemory(128, 0)])
    assert crowded.shortfall == 512 + 256 and crowded.must_hold(full[0], 500, False)


def test_a_host_that_others_have_filled_holds_even_those():
    vm = VmMemory(512, 100)
    assert pressure([vm], available=HOST // 128).must_hold(vm, 50, False)


def test_a_reserved_vm_counts_as_full():
    others = [VmMemory(512, 100)] * 8
    assert pressure([*others, VmMemory(512, 50)]).free == 2048 - 850
    assert pressure([*others, VmMemory(512, 50, reserved=True)]).free == 2048 - 800 - 512


@given(VMS, AVAILABLE, st.integers(0, 512), st.booleans())
def test_only_what_grows_unreserved_in_a_shortage_is_held(vms, available, growth, in_operation):
    found = pressure(vms, available)
    for vm in vms:
        if found.must_hold(vm, growth, in_operation):
            assert growth and not vm.reserved and found.shortfall and not found.eased
            assert not in_operation or growth > ALLOWANCE_MIB
        elif found.critical and not vm.reserved:
            assert growth <= ALLOWANCE_MIB * in_operation


@given(VMS, AVAILABLE)
def test_freeing_the_shortfall_lets_the_held_go_on_and_ends_the_shortage(vms, available):
    before = pressure(vms, available)
    after = pressure([*vms, VmMemory(0, -before.shortfall)], available + before.shortfall)
    assert after.eased and not after.shortfall
    assert before.spare <= before.free and not (before.shortfall and before.spare > 0)


@given(VMS, AVAILABLE, st.integers(1, 64))
def test_the_guard_looks_again_before_the_guests_can_take_what_is_free(vms, available, cpus):
    found = pressure(vms, available)
    seconds = found.seconds_to_next_look(cpus)
    assert seconds == 0.02 or seconds * cpus * 2048 <= available


@given(AVAILABLE, st.integers(0, 64))
def test_saves_never_take_the_last_of_the_host_but_one_always_runs(available, under_way):
    if pressure([], available).may_save(under_way):
        assert not under_way or available - (under_way + 1) * 224 >= HOST // 64
    else:
        assert under_way and available < HOST // 4


def test_a_vm_of_the_workers_own_does_not_unsettle_sandboxes_that_fit():
    full = [VmMemory(512, 500)] * 4
    found = pressure([*full, VmMemory(512, 300, internal=True)])
    assert not found.shortfall and not found.must_hold(full[0], 100, False)
    assert found.free == 2048 - 2300
