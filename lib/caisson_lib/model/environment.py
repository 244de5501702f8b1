"""How much a set of environment variables may hold, so that programs can start with it."""

from collections.abc import Mapping

from caisson_lib.base.errors import CaissonError, Reason

# Linux's limit on `NAME=value`.
MAX_VARIABLE_BYTES = (128 << 10) - 1
# Linux gives a program's arguments and variables 2 MiB. A template's may take 256 KiB of that.
MAX_SANDBOX_BYTES = 1 << 20
MAX_CELL_BYTES = 3 << 19
# Each one's NUL, and the pointer to it.
_OVERHEAD = 9


def check(variables: Mapping[str, str], whose: str, limit: int = MAX_SANDBOX_BYTES) -> None:
    """`whose` completes "The variables of ...". No value is quoted."""
    total = 0
    for name, value in variables.items():
        size = len(f"{name}={value}".encode())
        if size > MAX_VARIABLE_BYTES:
            raise _too_large(f"The variable {name[:100]} has", size, MAX_VARIABLE_BYTES)
        total += size + _OVERHEAD
    if total > limit:
        raise _too_large(f"The variables of {whose} have", total, limit)


def _too_large(subject: str, size: int, limit: int) -> CaissonError:
    return CaissonError(
        Reason.INVALID_ARGUMENT,
        f"env: {subject} {size} bytes, and the limit is {limit}, since Linux bounds what a "
        "program starts with. Put large values in files.",
    )
