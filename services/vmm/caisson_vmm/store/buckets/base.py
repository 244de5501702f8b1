"""Bytes by key, in a folder or in S3. Every method blocks, and is safe in any thread."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from prometheus_client import Counter

from caisson_lib.base.home import Home
from caisson_lib.settings import Settings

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
        """Everything under `folder/`, at any depth and in no set order."""


def local_folder(home: Home) -> Path:
    """Where the store is, unless `store.url` is set."""
    return home.path / "store"


def open_bucket(
    settings: Settings,
    timeout_seconds: float | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Bucket:
    """The installation's store. Nothing is sent until it is used.

    `timeout_seconds` is for a caller with a deadline of its own: a slow request is not retried.
    """
    # Imported here, since both build on this module, and obstore is large.
    if not settings.store.url:
        from caisson_vmm.store.buckets.folder import FolderBucket

        return FolderBucket(local_folder(settings.home) / LAYOUT)
    from caisson_vmm.store.buckets.s3 import S3Bucket

    timeout = timeout_seconds or settings.store.timeout_seconds
    return S3Bucket(settings.store, timeout, environment, retries_slow=not timeout_seconds)
