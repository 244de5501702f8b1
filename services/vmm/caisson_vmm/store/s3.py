"""A bucket in an S3-compatible service."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from caisson_lib.errors import CaissonError, Reason
from caisson_lib.settings import SettingsError
from caisson_lib.settings.store import StoreSettings
from caisson_vmm.store.bucket import ANSWERED, FAILED, LAYOUT, Bucket, Entry

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import S3Config

_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
DOCTOR_HINT = "; `caisson doctor` on a worker checks it."
_REFUSED = "refused this worker's credentials. Check the AWS_ variables and their rights"


def configuration(settings: StoreSettings, environment: Mapping[str, str]) -> "S3Config":
    config: S3Config = {"bucket": settings.url.split("/")[2]}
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
        return "has a certificate that this worker does not trust. See docs/store.md"
    return "does not answer. Try again"


def _entry(meta: "ObjectMeta") -> Entry:
    return Entry(meta["path"], meta["size"], meta["last_modified"].timestamp())


class S3Bucket(Bucket):
    def __init__(
        self, settings: StoreSettings, timeout_seconds: float, environment: Mapping[str, str]
    ) -> None:
        timeout = timedelta(seconds=timeout_seconds)
        self._store = S3Store(
            prefix="/".join([*settings.url.split("/")[3:], LAYOUT]),
            config=configuration(settings, environment),
            client_options={
                "allow_http": settings.endpoint.startswith("http://"),
                "connect_timeout": timeout / 2,
                "timeout": timeout,
            },
            # A quick failure is tried again. One that took the whole timeout is not.
            retry_config={
                "max_retries": 4,
                "retry_timeout": timeout / 2,
                "backoff": {"init_backoff": timeout / 100, "max_backoff": timeout / 10},
            },
        )

    def put(self, key: str, data: bytes) -> None:
        with _errors():
            self._store.put(key, data, use_multipart=False)

    def get(self, key: str) -> bytes | None:
        with _errors(may_be_absent=True):
            return bytes(self._store.get(key).bytes())
        return None

    def stat(self, key: str) -> Entry | None:
        with _errors(may_be_absent=True):
            return _entry(self._store.head(key))._replace(key=key)
        return None

    def copy(self, key: str, target: str) -> bool:
        try:
            with _errors():
                self._store.copy(key, target)
        except CaissonError:
            # Services differ in how they say that the source is missing.
            if self.exists(key):
                raise
            return False
        return True

    def delete_all(self, keys: Sequence[str]) -> None:
        if keys:
            with _errors():
                self._store.delete(keys)

    def list(self, folder: str) -> Iterator[Entry]:
        with _errors():
            for page in self._store.list(folder, chunk_size=1000):
                yield from map(_entry, page)


@contextmanager
def _errors(may_be_absent: bool = False) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        absent = isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error)
        if absent and may_be_absent:
            ANSWERED.inc()
            return
        FAILED.inc()
        refused = isinstance(error, PermissionDeniedError | UnauthenticatedError)
        raise CaissonError(
            Reason.STORE_UNAVAILABLE,
            f"The store {_REFUSED if refused else diagnosis(str(error))}{DOCTOR_HINT}",
        ) from None
    ANSWERED.inc()
