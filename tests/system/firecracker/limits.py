"""The limits on disks and the network, on this folder's installation."""

from tests.vmm.drivers.test_limits import (  # noqa: F401
    limited,
    save_a_large_cache,
    test_limits_hold_after_a_restart_a_snapshot_a_restore_a_claim_and_a_pause,
    test_operations_are_limited_and_a_snapshots_limits_are_not_kept,
)


def test_a_save_has_a_cache_that_the_limit_would_not_let_out_in_time(limited):  # noqa: F811
    save_a_large_cache(limited)
