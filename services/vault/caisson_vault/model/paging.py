"""Page tokens: the sort key of a page's last record."""

import re
from collections.abc import Callable
from typing import TypeVar

from caisson_lib.base.errors import CaissonError, Reason

T = TypeVar("T")

DEFAULT_PAGE_SIZE = 100
# Below gRPC's limit on a message, with room for one more large record.
MAX_PAGE_BYTES = 1 << 20
_PREFIX = "1:"


def read_token(token: str) -> str | None:
    if not token:
        return None
    if not token.startswith(_PREFIX) or not token.isprintable():
        raise _bad_token()
    return token.removeprefix(_PREFIX)


def read_number(token: str) -> int | None:
    if (key := read_token(token)) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,18}", key):
        raise _bad_token()
    return int(key)


def make_token(key: object) -> str:
    return f"{_PREFIX}{key}"


def _bad_token() -> CaissonError:
    return CaissonError(
        Reason.INVALID_ARGUMENT, "page_token must be the last reply's next_page_token."
    )


def cut_page(
    found: list[T], size: int, key: Callable[[T], str], weight: Callable[[T], int]
) -> tuple[list[T], str]:
    """`found` holds one record more than `size` if there is another page."""
    page: list[T] = []
    total = 0
    for record in found[:size]:
        total += weight(record)
        if page and total > MAX_PAGE_BYTES:
            break
        page.append(record)
    return page, make_token(key(page[-1])) if len(page) < len(found) else ""
