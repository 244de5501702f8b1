"""client.json, which tells this host's SDK and CLI where the api is, and with what key."""

import json
from dataclasses import asdict, dataclass

from caisson._connection.endpoint import Endpoint
from caisson_lib.base.files import write_atomically
from caisson_lib.base.home import Home

VERSION = 1
_OPTIONAL = ("ca_cert", "server_name")


@dataclass(frozen=True)
class ClientFile:
    url: str
    grpc_address: str
    api_key: str
    # Under TLS, as in `Endpoint`. They are left out of the file when they are empty.
    ca_cert: str = ""
    server_name: str = ""

    @classmethod
    def read(cls, home: Home) -> "ClientFile | None":
        """None if it is missing or damaged; `caisson up` then writes a new one."""
        try:
            stored = json.loads((home.path / "client.json").read_bytes())
            tls = (stored.get(key, "") for key in _OPTIONAL)
            found = cls(stored["url"], stored["grpc_address"], stored["api_key"], *tls)
            found.ports()
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return found

    def write(self, home: Home) -> None:
        fields = {
            key: value for key, value in asdict(self).items() if value or key not in _OPTIONAL
        }
        text = json.dumps({"version": VERSION, **fields}, indent=2)
        write_atomically(home.path / "client.json", f"{text}\n".encode())

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.url, self.api_key, self.ca_cert, self.server_name)

    def variables(self) -> dict[str, str]:
        """For Caisson's clients and E2B's, which send to E2B's cloud what has no URL here."""
        tls = {"CAISSON_CA_CERT": self.ca_cert, "CAISSON_TLS_SERVER_NAME": self.server_name}
        e2b_urls = ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL")
        return {
            "CAISSON_URL": self.url,
            "CAISSON_API_KEY": self.api_key,
            # Even if empty, to replace what the shell has from an earlier certificate.
            **(tls if self.endpoint.has_tls else {}),
            **dict.fromkeys(e2b_urls, self.endpoint.named_url),
            "E2B_DOMAIN": "localhost",
            "E2B_API_KEY": f"e2b_{self.api_key.removeprefix('caisson_')}",
        }

    def ports(self) -> tuple[int, int]:
        return int(self.url.rpartition(":")[2]), int(self.grpc_address.rpartition(":")[2])
