"""Which namespace and grant each sandbox has. A network exists once its record does."""

from pathlib import Path

from google.protobuf.message import DecodeError

from caisson_lib.base.files import write_atomically
from caisson_lib.base.home import Home
from caisson_netgw.namespaces.namespace import Namespace, is_pinned, unpin
from caisson_proto.netgw.v1.record_pb2 import NetworkRecord
from caisson_proto.vault.v1.grant_pb2 import Grant

VERSION = 2


class Records:
    """Kept with the run-time files, since namespaces do not outlive a boot either."""

    def __init__(self, home: Home) -> None:
        self.root = home.runtime / "netgw"
        self.namespaces = self.root / "namespaces"
        self._folder = self.root / "networks"

    def save(self, sandbox_id: str, namespace: Namespace, grant: Grant | None) -> None:
        record = NetworkRecord(
            version=VERSION, namespace=namespace.pin.name, grant=grant, process=namespace.process
        )
        write_atomically(self._folder / sandbox_id, record.SerializeToString(), durable=False)

    def move(self, sandbox_id: str, new_id: str) -> None:
        (self._folder / sandbox_id).rename(self._folder / new_id)

    def forget(self, sandbox_id: str) -> None:
        (self._folder / sandbox_id).unlink(missing_ok=True)

    def recover(self) -> dict[str, NetworkRecord]:
        """Returns the whole networks, and removes what a crash left half made."""
        for folder in (self.namespaces, self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        whole = {}
        for path in list(self._folder.iterdir()):
            record = _read(path)
            if record and (
                record.HasField("process") or is_pinned(self.namespaces / record.namespace)
            ):
                whole[path.name] = record
            else:
                path.unlink()
        claimed = {record.namespace for record in whole.values() if not record.HasField("process")}
        for path in list(self.namespaces.iterdir()):
            if path.name not in claimed:
                unpin(path)
        return whole


def _read(path: Path) -> NetworkRecord | None:
    if path.name.startswith("."):
        return None
    try:
        record = NetworkRecord.FromString(path.read_bytes())
    except DecodeError:
        return None
    if record.version > VERSION:
        raise SystemExit(
            f"The network of sandbox {path.name} was made by a newer release of Caisson. "
            "Upgrade Caisson, or run `caisson down` first."
        )
    return record if record.namespace else None
