"""The newest audit records that this replica has seen committed, kept outside the database.

Seals cannot show that the whole database was put back to an earlier state. This does.
"""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path
from uuid import UUID

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.service.isolation.helper_client import write_own_file
from caisson_vault.model.hash_chain import ORIGIN, Position

_VERSION = 1


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self._path = path
        # `pending` has the last batch of each of its writers, until that is seen in the chain.
        self.position, self.pending = _read(path) if path.exists() else (ORIGIN, {})
        self._saved = self._document()

    def advance(self, position: Position, chained: Mapping[UUID, int]) -> None:
        self.position = max(self.position, position)
        self.pending = dict(self.pending.items() - chained.items())

    async def save(self) -> None:
        if (document := self._document()) != self._saved:
            await asyncio.to_thread(write_own_file, self._path, json.dumps(document).encode())
            self._saved = document

    def _document(self) -> dict[str, object]:
        return {
            "version": _VERSION,
            "sequence": self.position.sequence,
            "link": self.position.link.hex(),
            "pending": {str(writer): number for writer, number in self.pending.items()},
        }


def _read(path: Path) -> tuple[Position, dict[UUID, int]]:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] == _VERSION:
            pending = {UUID(key): int(n) for key, n in document.get("pending", {}).items()}
            return Position(int(document["sequence"]), bytes.fromhex(document["link"])), pending
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise CaissonError(
        Reason.INTERNAL,
        f"{path} is not an audit checkpoint of version {_VERSION}. Restore it, or remove it to "
        "trust the log as it now stands.",
    )
