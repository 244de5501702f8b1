"""The newest audit record that this replica has seen committed, kept outside the database.

Seals cannot show that the whole database was put back to an earlier state. This does.
"""

import asyncio
import json
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.service.isolation.helper_client import write_own_file
from caisson_vault.model.hash_chain import ORIGIN, Position

_VERSION = 1


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.position = self._saved = _read(path) if path.exists() else ORIGIN

    def advance(self, position: Position) -> None:
        self.position = max(self.position, position)

    async def save(self) -> None:
        if (position := self.position) != self._saved:
            document = {"version": _VERSION, "sequence": position[0], "link": position[1].hex()}
            await asyncio.to_thread(write_own_file, self._path, json.dumps(document).encode())
            self._saved = position


def _read(path: Path) -> Position:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] == _VERSION:
            return Position(int(document["sequence"]), bytes.fromhex(document["link"]))
    except (ValueError, KeyError, TypeError):
        pass
    raise CaissonError(
        Reason.INTERNAL,
        f"{path} is not an audit checkpoint of version {_VERSION}. Restore it, or remove it to "
        "trust the log as it now stands.",
    )
