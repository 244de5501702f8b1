"""Where one installation keeps things. Several can share a host."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

DEFAULT_HOME = "/var/lib/caisson"
# The services that have users of their own under `caisson up`, and the name of any other caller.
ISOLATED = ("api", "scheduler", "vault")
ROOT = "root"
# The variable with which the supervisor tells one of those to change to its user.
ISOLATE = "ISOLATE_SERVICE"
SOCKET = "sock"
# Above what systemd gives to containers, and below the uids of VMs.
_UIDS = range(1_880_000_000, 1_900_000_000, len(ISOLATED) + 1)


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

    @property
    def sockets(self) -> Path:
        return self.runtime / "rpc"

    def socket_folder(self, callee: str, caller: str) -> Path:
        """Under `caisson up`, it holds the SOCKET on which one service answers one caller."""
        return self.sockets / f"{callee}.{caller}"

    def listener(self, service: str) -> str:
        """Where a service listens for those who call `socket`."""
        folder = self.socket_folder(service, ROOT)
        return f"unix:{folder / SOCKET}" if folder.exists() else self.socket(service)

    def uid(self, service: str) -> int:
        """Also its gid. It has no account, and owns no lasting file."""
        return _UIDS[int(self.id, 16) % len(_UIDS)] + ISOLATED.index(service)

    def prepare(self) -> None:
        # Whoever can reach `socket` may call anything, so the folder is its owner's alone.
        self.runtime.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        self.runtime.mkdir(mode=0o700, exist_ok=True)
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
