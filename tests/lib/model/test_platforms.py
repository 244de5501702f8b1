import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.model.platforms import can_resume, describe, incompatibility, version_for
from caisson_proto.vmm.v1.storage_pb2 import Platform

CPU = "AuthenticAMD family 25 model 1 features 0a1b2c3d"
platforms = st.builds(
    Platform,
    driver=st.sampled_from(["qemu", "firecracker"]),
    version=st.sampled_from(["1.12", "1.12.1", "1.14.2", "1.16.0", "1.16.1"]),
    cpu=st.sampled_from([CPU, "emulated Westmere-v1,+rdrand"]),
    kernel=st.sampled_from(["", "6.1", "6.8", "6.18", "7.0"]),
)


def platform(driver="firecracker", version="1.16.1", cpu=CPU, kernel="6.12"):
    return Platform(driver=driver, version=version, cpu=cpu, kernel=kernel)


@pytest.mark.parametrize(
    ("saved", "own", "used"),
    [
        ("1.16.1", "1.16.1", "1.16.1"),
        ("1.12.1", "1.16.1", "1.12.1"),
        ("1.12", "1.16.1", "1.12.1"),
        ("1.16.0", "1.16.1", "1.16.1"),
        ("1.14.2", "1.14.2", "1.14.2"),
        ("1.14.2", "1.16.1", ""),
        ("1.16.1", "1.16.0", ""),
        ("1.16.1", "1.12.1", ""),
    ],
)
def test_a_snapshot_is_resumed_by_the_firecracker_that_wrote_it(saved, own, used):
    assert version_for(platform(version=saved), platform(version=own)) == used


@pytest.mark.parametrize(
    ("saved", "here", "cause"),
    [
        ({"kernel": "6.8"}, {"kernel": "6.12"}, ""),
        ({"kernel": ""}, {}, ""),
        ({"kernel": "6.12"}, {"kernel": "6.8"}, "Linux 6.12"),
        ({"kernel": "7.0", "cpu": "emulated"}, {"kernel": "6.8", "cpu": "emulated"}, ""),
        ({"cpu": "another"}, {}, "the CPU another"),
        ({"driver": "qemu"}, {}, "driver qemu"),
        ({"driver": "qemu", "version": "1.12.1"}, {"driver": "qemu"}, "qemu version 1.12.1"),
    ],
)
def test_what_keeps_a_worker_from_resuming(saved, here, cause):
    why = incompatibility(platform(**saved), platform(**here))
    assert cause in why and bool(why) == bool(cause)


@given(platforms, platforms)
def test_the_scheduler_and_the_vmm_agree(saved, here):
    assert can_resume(describe(saved), describe(here)) == (not incompatibility(saved, here))
    assert not incompatibility(here, here)


def test_a_platform_that_was_stored_without_patch_or_kernel_finds_a_worker():
    assert can_resume(f"firecracker 1.12 on {CPU}", describe(platform()))
    assert not can_resume(describe(platform()), f"firecracker 1.12 on {CPU}")
    assert not can_resume(describe(platform()), "")
