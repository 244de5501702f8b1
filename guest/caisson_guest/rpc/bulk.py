"""Protobuf messages that hold one run of bytes, made and read without copying those bytes.

The library copies them twice or more each way, and a copy is what a transfer costs a guest.
"""

_LENGTH_DELIMITED = 2
# A tag and a length below 2**28.
_MAX_PREFIX = 5


def prefix(field: int, size: int) -> bytes:
    """What comes before the bytes. The field's number must be below 16."""
    encoded = bytearray([field << 3 | _LENGTH_DELIMITED])
    while size > 0x7F:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])


def only_bytes(field: int, message: bytes) -> memoryview | None:
    """The field's value, or None if the message holds anything else."""
    for start in range(2, min(_MAX_PREFIX, len(message)) + 1):
        if message[start - 1] <= 0x7F:
            whole = message[:start] == prefix(field, len(message) - start)
            return memoryview(message)[start:] if whole else None
    return None
