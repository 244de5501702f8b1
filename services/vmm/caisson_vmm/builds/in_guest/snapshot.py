"""Joins a snapshot's two disks, as its sandbox saw them."""

import os
import shutil

from . import SOURCES, TEMPLATE, exiting_on_error, overlay

_LOWER, _WRITABLE = SOURCES
# The writable disk's layout is the agent's, as is the place of its folder.
_FOLDER = f"{_WRITABLE}/folder"
_FOLDER_IN_TEMPLATE = "/var/lib/caisson/disk"


def main() -> None:
    overlay.flatten([f"{_WRITABLE}/upper", _LOWER])
    target = TEMPLATE + _FOLDER_IN_TEMPLATE
    if os.path.isdir(_FOLDER) and os.path.realpath(target) == target:
        shutil.rmtree(target, ignore_errors=True)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        overlay.copy(_FOLDER, target)


with exiting_on_error():
    main()
