"""Dividing a VM's limit among its drives, and putting it in each VMM's terms."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.home import Home
from caisson_lib.settings import SettingsError, parse_settings
from caisson_vmm.drivers.throttling import firecracker_rate_limiter, qemu_throttle
from caisson_vmm.host.layout import WRITABLE
from caisson_vmm.model.drive_limits import DriveLimit, Rate, busy_drives, shares

rates = st.builds(Rate, st.integers(4 << 20, 100_000 << 20), st.integers(100, 10_000_000))


@given(st.integers(1, len(WRITABLE)), st.sets(st.sampled_from(WRITABLE)))
def test_shares_add_up_and_the_busy_drives_have_most(count, busy):
    divided = shares(WRITABLE, in_use := WRITABLE[:count], busy)
    assert divided.keys() == set(WRITABLE) and min(divided.values()) > 0
    assert sum(divided.values()) == pytest.approx(1)
    assert sum(divided[name] for name in busy.intersection(in_use) or in_use) >= 0.75


@given(rates, st.sampled_from([(1, 0), (0, 1)]))
def test_a_drive_that_uses_its_idle_share_becomes_busy(limit, kind):
    idle = limit.times(shares(WRITABLE, WRITABLE, WRITABLE[1:])[WRITABLE[0]])
    held = Rate(idle.bytes * kind[0], idle.operations * kind[1])
    assert busy_drives({"held": held, "quiet": held.times(0.1)}, limit) == {"held"}
    assert not busy_drives({"held": held}, Rate())


@given(rates, st.floats(1 / 128, 1))
def test_firecrackers_buckets_refill_at_the_drives_share(total, share):
    limiter = firecracker_rate_limiter(DriveLimit("group", total, share))
    for name, wanted in (("bandwidth", total.bytes), ("ops", total.operations)):
        rate = 1000 * limiter[name]["size"] / limiter[name]["refill_time"]
        assert 0.99 * wanted * share <= rate <= 1.000001 * wanted * share


def test_no_limit_replaces_one_and_keeps_the_drive_in_its_group():
    none = DriveLimit("group", Rate(), 0.5)
    assert [bucket["size"] for bucket in firecracker_rate_limiter(none).values()] == [0, 0]
    assert min(qemu_throttle("disk", none)[name] for name in ("bps", "iops")) >= 10**12


@pytest.mark.parametrize("name", ["disk_mib_per_second", "disk_operations_per_second"])
def test_a_limit_that_would_starve_the_guest_is_refused(tmp_path, name):
    with pytest.raises(SettingsError, match=f"{name}.*at least"):
        parse_settings(Home(tmp_path), f"vmm.{name} = 3", {})
