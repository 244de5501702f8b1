"""Tries each thing that workers need of a bucket."""

import secrets

from caisson_vmm.store.buckets.base import Bucket


def check_bucket(bucket: Bucket) -> str:
    """What the service gets wrong, or nothing. Raises STORE_UNAVAILABLE."""
    key, data = f"probes/{secrets.token_hex(8)}", secrets.token_bytes(4096)
    copy = f"{key}.copy"
    bucket.put(key, data)
    try:
        if bucket.get(key) != data:
            return "does not give back what was just written"
        if key not in (entry.key for entry in bucket.list("probes")):
            return "does not list what was just written"
        bucket.copy(key, copy)
        bucket.delete(key)
        if bucket.exists(key):
            return "still has what was just deleted"
        if bucket.get(copy) != data:
            return "does not keep a copy once its source is deleted"
        return ""
    finally:
        bucket.delete_all([key, copy])
