"""Layers as overlayfs joins them, and how they get onto the new template's disk."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from . import TEMPLATE, StepError, entries

_OPAQUE = "trusted.overlay.opaque"


def copy(source: str, target: str) -> None:
    _run("cp", "--archive", "--sparse=always", "--no-target-directory", source, target)


def bind(source: str, target: str) -> None:
    _run("mount", "--bind", "--read-only", source, target)


def unbind(target: str) -> None:
    _run("umount", "--lazy", target)


def keep_layers_whole() -> None:
    """From now on no layer refers to what a lower one holds, which `flatten` could not follow."""
    for feature in ("redirect_dir", "metacopy"):
        Path("/sys/module/overlay/parameters", feature).write_text("N")


def flatten(layers: Sequence[str], disk: str = TEMPLATE) -> None:
    """Leaves on the disk what the layers show together. The first is the uppermost.

    If the lowest is the disk itself, only what the others change is written.
    """
    if layers and os.path.samefile(layers[-1], disk):
        layers = layers[:-1]
    else:
        for name in os.listdir(disk):
            entries.remove(os.path.join(disk, name))
    if not layers:
        return
    with tempfile.TemporaryDirectory() as outline, tempfile.TemporaryDirectory() as joined:
        _remove_hidden(layers, disk, outline)
        # One option for each, since an image can have more layers than one option can name.
        options = [f"lowerdir+={layer}" for layer in (*layers, outline)]
        _run(
            "mount",
            "-t",
            "overlay",
            "-o",
            ",".join(["ro,redirect_dir=follow", *options]),
            "overlay",
            joined,
        )
        try:
            copy(joined, disk)
        finally:
            _run("umount", joined)


def _remove_hidden(layers: Sequence[str], disk: str, outline: str) -> None:
    """Removes from the disk what the layers delete or replace.

    `outline` gets the folders that they add to. Overlayfs would list the whiteouts in a folder that
    only one layer has.
    """
    pending = [("", layers)]
    while pending:
        folder, having = pending.pop()
        # The layers have all that the folder is to keep.
        for attribute in os.listxattr(disk + folder):
            os.removexattr(disk + folder, attribute)
        found: dict[str, list[str]] = {}
        for layer in having:
            for name in os.listdir(layer + folder):
                found.setdefault(f"{folder}/{name}", []).append(layer)
        for path, holders in found.items():
            if entries.is_real_folder(disk + path) and all(_merges(x + path) for x in holders):
                os.mkdir(outline + path)
                pending.append((path, holders))
            else:
                entries.remove(disk + path)


def _merges(path: str) -> bool:
    """Whether what lower layers have at this path shows through."""
    if not entries.is_real_folder(path):
        return False
    with suppress(OSError):
        return os.getxattr(path, _OPAQUE) != b"y"
    return True


def _run(*argv: str) -> None:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        raise StepError("".join(done.stderr.splitlines()[:1]) or f"{argv[0]} failed.")
