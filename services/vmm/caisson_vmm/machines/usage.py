"""A machine's recent use of CPU, memory and disk, from its guest's answers to pings."""

import time
from collections import deque

from caisson_proto.api.v1.sandbox_pb2 import Usage
from caisson_proto.guest.v1.agent_pb2 import PingResponse

_SPACING_SECONDS = 5
_KEPT = 720


class UsageHistory:
    def __init__(self) -> None:
        # Serialised, which takes a tenth of the memory.
        self._samples: deque[bytes] = deque(maxlen=_KEPT)
        self._last = float("-inf")

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last >= _SPACING_SECONDS

    def note(self, answer: PingResponse) -> None:
        if self.is_due:
            self._last = time.monotonic()
            sample = Usage(
                cpu_permille=min(answer.cpu_permille, 1000),
                memory_used_bytes=answer.memory_used_bytes,
                memory_cached_bytes=answer.memory_cached_bytes,
                memory_total_bytes=answer.memory_total_bytes,
                disk_used_bytes=answer.disk_used_bytes,
                disk_total_bytes=answer.disk_total_bytes,
            )
            sample.time.GetCurrentTime()
            self._samples.append(sample.SerializeToString())

    def samples(self) -> list[Usage]:
        return [Usage.FromString(sample) for sample in self._samples]
