"""The ids of tenants' data keys: an owner's tag, and then a version."""

OWNER_BYTES = 8
KEY_ID_BYTES = OWNER_BYTES + 4
# The key that every worker may have: its tag, and a name for its tenant that no scope can have.
SHARED_OWNER = bytes(OWNER_BYTES)
SHARED_TENANT = "*"


def key_id(owner: bytes, version: int) -> bytes:
    return owner + version.to_bytes(KEY_ID_BYTES - OWNER_BYTES)


def split_key_id(key: bytes) -> tuple[bytes, int]:
    return key[:OWNER_BYTES], int.from_bytes(key[OWNER_BYTES:])
