"""One bounded log file for each process.

Processes append to their files themselves, so none of them depends on the supervisor being alive.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from caisson_lib.base.home import Home

MAX_BYTES = 16 << 20
_TAIL_BYTES = 8192


def log_path(home: Home, name: str) -> Path:
    return home.path / "logs" / f"{name}.log"


def open_log(home: Home, name: str) -> BinaryIO:
    path = log_path(home, name)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    return path.open("ab")


def rotate(path: Path, limit: int = MAX_BYTES) -> None:
    """Moves the end of a full log to NAME.log.1, in place of the one before."""
    with suppress(FileNotFoundError), path.open("r+b") as log:
        size = log.seek(0, os.SEEK_END)
        if size > limit:
            log.seek(max(size - 2 * limit, 0))
            kept = log.read()
            log.truncate(0)
            path.with_suffix(".log.1").write_bytes(kept)


def last_line(home: Home, name: str) -> str:
    """The last line of a log, for people."""
    try:
        with log_path(home, name).open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    except FileNotFoundError:
        return ""
    try:
        entry = json.loads(line)
        return f"{entry['message']} {entry.get('error', '')}".strip()
    except (ValueError, KeyError, TypeError):
        return line
