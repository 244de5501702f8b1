"""Pages of a list, newest first by default. A token is the position of the last record shown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from google.protobuf.message import Message

from caisson_lib.base.errors import CaissonError, Reason

DEFAULT_PAGE_SIZE = 100
# gRPC clients refuse a message of over 4 MiB unless told otherwise.
MAX_PAGE_BYTES = 3 << 20

M = TypeVar("M", bound=Message)


@dataclass(frozen=True)
class Page:
    size: int
    # The position that the page starts beyond.
    before: int
    oldest_first: bool = False

    @classmethod
    def asked(cls, size: int, token: str, oldest_first: bool = False) -> Self:
        check_token(token, r"[0-9]{0,18}")
        start = 0 if oldest_first else 2**63 - 1
        return cls(size or DEFAULT_PAGE_SIZE, int(token) if token else start, oldest_first)

    @property
    def limit(self) -> int:
        """One more than is shown, to tell whether there is another page."""
        return self.size + 1

    def cut(self, found: Sequence[tuple[int, M]]) -> tuple[list[M], str]:
        """Takes each message with its position. Gives those to show, and the next token."""
        shown = total = 0
        for _, message in found[: self.size]:
            total += message.ByteSize()
            if shown and total > MAX_PAGE_BYTES:
                break
            shown += 1
        token = str(found[shown - 1][0]) if shown < len(found) else ""
        return [message for _, message in found[:shown]], token


def check_token(token: str, pattern: str) -> None:
    if not re.fullmatch(pattern, token):
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            "page_token is not one that Caisson gave. Pass next_page_token as it came.",
        )
