"""Bytes by key, in a folder or in S3. Every method blocks, and is safe in any thread."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from prometheus_client import Counter

# Raised only with a change that earlier releases could not share a store with.
LAYOUT = "v1"

# Declared here, so that a worker with no S3 has the series too.
_REQUESTS = Counter("caisson_store_requests", "Requests to S3 that have ended.", ["outcome"])
ANSWERED, FAILED = _REQUESTS.labels("ok"), _REQUESTS.labels("store_unavailable")


class Entry(NamedTuple):
    key: str
    size: int
    # Seconds since 1970, by the store's clock and not the worker's.
    modified: float


class Bucket(Protocol):
    """A write is atomic, durable and seen by all once it returns.

    A store that cannot be reached raises STORE_UNAVAILABLE, and is never taken for an empty one.
    """

    def put(self, key: str, data: bytes) -> None: ...

    def get(self, key: str) -> bytes | None: ...

    def stat(self, key: str) -> Entry | None: ...

    def exists(self, key: str) -> bool:
        return self.stat(key) is not None

    def copy(self, key: str, target: str) -> bool:
        """False if there is no such key."""
        if (data := self.get(key)) is not None:
            self.put(target, data)
        return data is not None

    def delete(self, key: str) -> None:
        """Succeeds also if there is no such key."""
        self.delete_all([key])

    def delete_all(self, keys: Sequence[str]) -> None: ...

    def list(self, folder: str) -> Iterator[Entry]:
        """Everything under `folder/`, at any depth and in no set order.

        It is read as it is asked for. After a retry, a key may be given again.
        """
