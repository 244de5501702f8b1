"""A worker's name that belongs to its data directory, where host names are used again."""

import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from caisson_lib.base.files import sync_path

_STEM_LENGTH = 54


def new_name(host: str) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", host.partition(".")[0].lower())[:_STEM_LENGTH].strip("-")
    return f"{stem or 'worker'}-{secrets.token_hex(4)}"


def persistent_name(path: Path, host: str) -> str:
    """Made at the first call. The vmm and netgw start together, and the first to write wins."""
    if not path.exists():
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f".{path.name}.") as temp:
            print(new_name(host), file=temp, flush=True)
            os.fsync(temp.fileno())
            with suppress(FileExistsError):
                os.link(temp.name, path)
        sync_path(path.parent)
    return path.read_text(errors="replace").strip()
