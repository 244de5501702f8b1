"""A drive's limit, in each VMM's own terms."""

import math

from caisson_vmm.model.drive_limits import DriveLimit

# In place of none. To take a drive out of its group, QEMU would wait for the drive's requests.
_QEMU_UNLIMITED = 10**12
# An empty bucket is looked at again after 100 ms, so a smaller one would not reach its rate.
_BUCKET_SECONDS = 0.125
# Above Linux's largest request. Firecracker logs an error for one that its bucket cannot hold.
_REQUEST_BYTES = 2 << 20


def qemu_throttle(name: str, limit: DriveLimit) -> dict[str, object]:
    """The arguments of `block_set_io_throttle`."""
    return {
        "device": name,
        "group": limit.group,
        "bps": int(limit.total.bytes) or _QEMU_UNLIMITED,
        "iops": int(limit.total.operations) or _QEMU_UNLIMITED,
        **dict.fromkeys(("bps_rd", "bps_wr", "iops_rd", "iops_wr"), 0),
    }


def firecracker_rate_limiter(limit: DriveLimit) -> dict[str, object]:
    """Has both buckets: one that is left out would stay as a snapshot had it."""
    rate = limit.total.times(limit.share)
    return {"bandwidth": _bucket(rate.bytes, _REQUEST_BYTES), "ops": _bucket(rate.operations, 1)}


def _bucket(per_second: float, largest: int) -> dict[str, int]:
    if not per_second:
        return {"size": 0, "refill_time": 0}
    size = math.ceil(per_second * _BUCKET_SECONDS) + largest
    return {"size": size, "refill_time": math.ceil(1000 * size / per_second)}
