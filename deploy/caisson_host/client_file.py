"""client.json, which tells this machine's SDK and CLI where the api is, and with what key."""

import json
from dataclasses import asdict, dataclass

from caisson_lib.files import write_atomically
from caisson_lib.home import Home

VERSION = 1


@dataclass(frozen=True)
class ClientFile:
    url: str
    grpc_address: str
    api_key: str

    @classmethod
    def read(cls, home: Home) -> "ClientFile | None":
        """None if it is missing or damaged; `caisson up` then writes a new one."""
        try:
            stored = json.loads((home.path / "client.json").read_bytes())
            found = cls(stored["url"], stored["grpc_address"], stored["api_key"])
            found.ports()
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return found

    def write(self, home: Home) -> None:
        text = json.dumps({"version": VERSION, **asdict(self)}, indent=2)
        write_atomically(home.path / "client.json", f"{text}\n".encode())

    def ports(self) -> tuple[int, int]:
        return int(self.url.rpartition(":")[2]), int(self.grpc_address.rpartition(":")[2])
