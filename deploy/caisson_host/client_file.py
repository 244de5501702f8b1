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

    def variables(self) -> dict[str, str]:
        """For Caisson's clients and E2B's, which send to E2B's cloud what has no URL here."""
        return {
            "CAISSON_URL": self.url,
            "CAISSON_API_KEY": self.api_key,
            **dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), self.url),
            "E2B_DOMAIN": "localhost",
            "E2B_API_KEY": f"e2b_{self.api_key.removeprefix('caisson_')}",
        }

    def ports(self) -> tuple[int, int]:
        return int(self.url.rpartition(":")[2]), int(self.grpc_address.rpartition(":")[2])
