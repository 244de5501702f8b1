"""A bucket in an S3-compatible service."""

import random
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.settings import SettingsError
from caisson_lib.settings.store import StoreSettings
from caisson_vmm.store.buckets.base import ANSWERED, FAILED, LAYOUT, Bucket, Entry
from caisson_vmm.store.parallel import in_parallel

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import S3Config

T = TypeVar("T")

_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
DOCTOR_HINT = "; `caisson doctor` on a worker checks it."
_REFUSED = "refused this worker's credentials. Check the AWS_ variables and their rights"
_THROTTLED = re.compile(r"status code: (429|503)|<Code>SlowDown<")
_SLOW = re.compile(r"kind: Timeout|status code: (408|504)|<Code>RequestTimeout<")
_PAGE = 1000
_LIST_RESTARTS = 4


def configuration(settings: StoreSettings, environment: Mapping[str, str]) -> "S3Config":
    # Not every service has S3's bulk delete.
    config: S3Config = {"bucket": settings.url.split("/")[2], "disable_bulk_delete": True}
    if settings.endpoint:
        config["endpoint"] = settings.endpoint
    if settings.region:
        config["region"] = settings.region
    key, secret = environment.get("AWS_ACCESS_KEY_ID"), environment.get("AWS_SECRET_ACCESS_KEY")
    if key and secret:
        config["access_key_id"], config["secret_access_key"] = key, secret
        if token := environment.get("AWS_SESSION_TOKEN"):
            config["session_token"] = token
    # With no credentials the client asks EC2's metadata service, which only suits Amazon's own S3.
    elif key or secret or (settings.endpoint and not any(map(environment.get, _ROLE_VARIABLES))):
        raise SettingsError(
            f"The store at {settings.url} needs credentials. Set both AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        )
    return config


def diagnosis(error: str) -> str:
    """What went wrong, in words of our own: a service's answer may quote the credentials."""
    if "NoSuchBucket" in error:
        return "has no such bucket. Make it, or correct store.url"
    if status := re.search(r"status code: (\d{3})", error):
        if status[1] in ("401", "403"):
            return _REFUSED
        return f"answered with status {status[1]}. Try again"
    if "redirect" in error.lower():
        return "is in another region. Correct store.region"
    if "certificate" in error.lower():
        return "has a certificate that this worker does not trust. See docs/operating/bucket.md"
    return "does not answer. Try again"


def should_retry(error: str, failing: float, quiet: float) -> bool:
    """Waits longer for a store that is busy than for one that is dead. Times are in timeouts.

    `failing` is the time since the request first failed, and `quiet` is the last stretch of it in
    which no other request succeeded.
    """
    if _THROTTLED.search(error):
        return quiet < 2 and failing < 5
    return bool(_SLOW.search(error)) and quiet < 1 / 2 and failing < 5


def _unavailable(problem: str) -> CaissonError:
    return CaissonError(Reason.STORE_UNAVAILABLE, f"The store {problem}{DOCTOR_HINT}")


def _entry(meta: "ObjectMeta") -> Entry:
    return Entry(meta["path"], meta["size"], meta["last_modified"].timestamp())


class S3Bucket(Bucket):
    def __init__(
        self,
        settings: StoreSettings,
        timeout_seconds: float,
        environment: Mapping[str, str],
        *,
        retries_slow: bool = True,
    ) -> None:
        self._timeout_seconds = timeout_seconds
        self._retries_slow = retries_slow
        self._last_answer = 0.0
        timeout = timedelta(seconds=timeout_seconds)
        self._store = S3Store(
            prefix="/".join([*settings.url.split("/")[3:], LAYOUT]),
            config=configuration(settings, environment),
            client_options={
                "allow_http": settings.endpoint.startswith("http://"),
                "connect_timeout": timeout / 2,
                "timeout": timeout,
            },
            # For quick failures. The client has one budget for all kinds of failure, and never
            # repeats a DELETE that timed out, so `_request` retries what is slow or throttled.
            retry_config={
                "max_retries": 4,
                "retry_timeout": timeout / 2,
                "backoff": {"init_backoff": timeout / 100, "max_backoff": timeout / 10},
            },
        )

    def put(self, key: str, data: bytes) -> None:
        self._request(lambda: self._store.put(key, data, use_multipart=False))

    def get(self, key: str) -> bytes | None:
        return self._request(lambda: bytes(self._store.get(key).bytes()), may_be_absent=True)

    def stat(self, key: str) -> Entry | None:
        meta = self._request(lambda: self._store.head(key), may_be_absent=True)
        return _entry(meta)._replace(key=key) if meta else None

    def copy(self, key: str, target: str) -> bool:
        try:
            self._request(lambda: self._store.copy(key, target))
        except CaissonError:
            # Services differ in how they say that the source is missing.
            if self.exists(key):
                raise
            return False
        return True

    def delete(self, key: str) -> None:
        # Some services answer 404 for a key that is not there.
        self._request(lambda: self._store.delete(key), may_be_absent=True)

    def delete_all(self, keys: Sequence[str]) -> None:
        in_parallel(self.delete, keys)

    def list(self, folder: str) -> Iterator[Entry]:
        pages: Iterator[Sequence[ObjectMeta]] | None = None
        restarts, begun = 0, False

        def next_page() -> "Sequence[ObjectMeta]":
            nonlocal pages, restarts, begun
            if restarts > _LIST_RESTARTS:
                FAILED.inc()
                raise _unavailable("keeps breaking off a listing. Try again")
            pages = pages or iter(self._store.list(folder, chunk_size=_PAGE))
            try:
                page = next(pages, ())
            except (BaseError, OSError):
                # A retry begins again, since not every service lists in an order to resume by.
                pages, restarts, begun = None, restarts + begun, False
                raise
            begun = True
            return page

        while page := self._request(next_page):
            yield from map(_entry, page)

    def _request(self, send: Callable[[], T], *, may_be_absent: bool = False) -> T | None:
        first_failure = None
        while True:
            try:
                result: T | None = send()
                break
            except (BaseError, OSError) as error:
                text, now = str(error), time.monotonic()
                if (
                    may_be_absent
                    and isinstance(error, FileNotFoundError)
                    and "NoSuchBucket" not in text
                ):
                    result = None
                    break
                first_failure = first_failure or now
                failing, quiet = now - first_failure, now - max(first_failure, self._last_answer)
                timeout = self._timeout_seconds
                if not (
                    self._retries_slow and should_retry(text, failing / timeout, quiet / timeout)
                ):
                    FAILED.inc()
                    refused = isinstance(error, PermissionDeniedError | UnauthenticatedError)
                    raise _unavailable(_REFUSED if refused else diagnosis(text)) from None
            time.sleep(random.uniform(timeout / 20, timeout / 5))
        self._last_answer = time.monotonic()
        ANSWERED.inc()
        return result
