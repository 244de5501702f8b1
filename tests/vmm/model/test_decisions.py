import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_lib.settings import SettingsError
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.vmm.v1.machine_pb2 import AttachedVolume
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec
from caisson_vmm.model.driver_choice import decide_driver
from caisson_vmm.model.resources import limits_for
from caisson_vmm.model.volumes import with_volumes


@pytest.mark.parametrize(
    ("wanted", "problem", "driver", "emulated"),
    [
        ("auto", "", "firecracker", False),
        ("qemu", "", "qemu", False),
        ("firecracker", "", "firecracker", False),
        ("auto", "no svm", "qemu", True),
        ("qemu", "no svm", "qemu", True),
    ],
)
def test_the_choice_of_driver(wanted, problem, driver, emulated):
    choice = decide_driver(wanted, problem)
    assert (choice.driver, choice.emulated) == (driver, emulated) and problem in choice.reason


def test_firecracker_without_kvm_is_refused_with_the_cause():
    with pytest.raises(SettingsError, match="no svm"):
        decide_driver("firecracker", "no svm")


@given(st.integers(1, 32), st.integers(128, 1 << 20))
def test_limits_leave_room_for_the_whole_guest(cpus, memory_mib):
    limits = limits_for(Shape(cpus=cpus, memory_mib=memory_mib), 64)
    assert memory_mib + 64 < limits.memory_bytes >> 20 <= memory_mib * 1.02 + 64
    assert cpus <= limits.cpu_quota_us / 100_000 < cpus + 1


def test_a_snapshots_volumes_keep_their_slots():
    spec = MachineSpec(volumes=[{"path": "/a", "revision_id": "old"}])
    asked = [AttachedVolume(path=path, revision_id="new") for path in ("/b", "/a")]
    volumes = with_volumes(spec, asked).volumes
    assert [(v.path, v.revision_id) for v in volumes] == [("/a", "old"), ("/b", "new")]
    with pytest.raises(CaissonError, match="4 volumes"):
        with_volumes(spec, [AttachedVolume(path=f"/{n}") for n in range(4)])
