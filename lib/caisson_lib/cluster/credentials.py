"""A member's certificate, its key and its authority, as files that may be replaced at any time."""

import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.files import write_atomically
from caisson_lib.cluster.certificates import (
    CertificateInfo,
    ClusterAuthority,
    key_matches,
    read_certificate,
)

log = logging.getLogger(__name__)

# The names of a Kubernetes TLS secret.
AUTHORITY, CERTIFICATE, KEY, AUTHORITY_KEY = "ca.crt", "tls.crt", "tls.key", "ca.key"
_RELOAD_SECONDS = 1


@dataclass(frozen=True)
class Credentials:
    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)

    @property
    def info(self) -> CertificateInfo:
        return read_certificate(self.certificate)

    @classmethod
    def read(cls, folder: Path) -> "Credentials":
        """Raises OSError or ValueError."""
        found = cls(*((folder / name).read_bytes() for name in (AUTHORITY, CERTIFICATE, KEY)))
        read_certificate(found.certificate)
        if not key_matches(found.certificate, found.key):
            raise ValueError(f"{KEY} is not the key of {CERTIFICATE}")
        return found

    def write(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(folder / AUTHORITY, self.authority)
        write_atomically(folder / KEY, self.key)
        write_atomically(folder / CERTIFICATE, self.certificate)


def read_authority(folder: Path) -> ClusterAuthority:
    """From the vault's folder. Raises OSError or ValueError."""
    return ClusterAuthority(*((folder / n).read_bytes() for n in (AUTHORITY, AUTHORITY_KEY)))


class CredentialFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._held: Credentials | None = None
        self._next_reload = 0.0

    def current(self) -> Credentials:
        """The last whole set that was seen. It stays the same object until the files change."""
        if self._held is None or time.monotonic() >= self._next_reload:
            self._next_reload = time.monotonic() + _RELOAD_SECONDS
            try:
                certificate = self.path / CERTIFICATE
                if not self._held or self._held.certificate != certificate.read_bytes():
                    self._held = Credentials.read(self.path)
            except (OSError, ValueError) as error:
                if self._held is None:
                    message = f"There is no usable certificate in {self.path}: {error}."
                    raise CaissonError(Reason.UNAVAILABLE, message) from None
                log.warning("keeping the old certificate", extra={"error": str(error)})
        return self._held
