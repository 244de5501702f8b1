"""Where one installation keeps things. Several can share a host."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

DEFAULT_HOME = "/var/lib/caisson"


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def from_environment(cls) -> "Home":
        return cls(Path(os.environ.get("CAISSON_HOME") or DEFAULT_HOME).expanduser().resolve())

    @property
    def id(self) -> str:
        """Tells this installation's cgroups and run-time files from another's."""
        return hashlib.sha256(os.fsencode(self.path)).hexdigest()[:12]

    @property
    def runtime(self) -> Path:
        """Sockets, locks and namespaces: short enough for a socket path, and gone after a boot."""
        return Path(os.environ.get("CAISSON_RUNTIME_DIR") or "/run/caisson") / self.id

    def state(self, service: str) -> Path:
        """A service's own lasting files."""
        return self.path / service

    def socket(self, service: str) -> str:
        """A service's gRPC target."""
        return f"unix:{self.runtime}/{service}.sock"

    def prepare(self) -> None:
        # Whoever can reach a socket is trusted as a service, so the folder is its owner's alone.
        self.runtime.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        self.runtime.mkdir(mode=0o700, exist_ok=True)
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
