"""The start of an upload, kept so that it can be sent again to another worker."""

from collections.abc import AsyncIterator
from typing import Any

# A worker refuses on the first message, by when no more than a flow-control window is under way.
KEPT_BYTES = 4 << 20
_MESSAGE_OVERHEAD = 512


class Replay:
    """Each iteration starts again from the first message, as long as `whole` is true."""

    def __init__(self, first: Any, rest: AsyncIterator[Any]) -> None:
        self.first = first
        self.whole = True
        self._kept = [first]
        self._size = 0
        self._rest = rest
        self._position = 0

    def __aiter__(self) -> "Replay":
        self._position = 0
        return self

    async def __anext__(self) -> Any:
        self._position += 1
        if self._position <= len(self._kept):
            return self._kept[self._position - 1]
        message = await anext(self._rest)
        self._size += len(message.data) + _MESSAGE_OVERHEAD
        self.whole = self._size <= KEPT_BYTES
        if self.whole:
            self._kept.append(message)
        else:
            self._kept.clear()
        return message
