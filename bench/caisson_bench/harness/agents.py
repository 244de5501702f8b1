"""A sandbox that keeps data in its memory, as an agent's does, and has it checked from outside."""

import hashlib
import inspect
from collections.abc import Sequence

from caisson import Sandbox
from caisson_bench.harness import pattern

PIECE_MB = 10
_SECONDS = 3600


class Agent:
    def __init__(self, box: Sandbox) -> None:
        self.box = box
        self.pieces: list[str] = []
        self._sums: dict[str, str] = {}
        box.run("mount -t tmpfs -o size=100% held /mnt", user="root", check=True)

    def writing(self, megabytes: int) -> list[str]:
        """The command that adds so much."""
        numbers = range(len(self.pieces), len(self.pieces) + megabytes // PIECE_MB)
        new = [f"/mnt/{self.box.id}-{number}" for number in numbers]
        self.pieces += new
        for piece in new:
            data = b"".join(pattern.blocks(piece, PIECE_MB))
            self._sums[piece] = hashlib.md5(data, usedforsecurity=False).hexdigest()
        return ["python3", "-c", inspect.getsource(pattern), str(PIECE_MB), *new]

    def run(self, command: Sequence[str]) -> str:
        return self.box.run(command, check=True, timeout=_SECONDS).stdout

    def check(self, pieces: Sequence[str] = ()) -> None:
        """All of them, if none is named."""
        pieces = pieces or self.pieces
        found = self.run(["md5sum", *pieces]).split()[::2]
        if found != [self._sums[piece] for piece in pieces]:
            raise RuntimeError(f"What sandbox {self.box.id} kept in its memory has changed.")
