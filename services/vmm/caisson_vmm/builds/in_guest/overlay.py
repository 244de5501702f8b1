"""Layers as overlayfs joins them, and how they get onto the new template's disk."""

import subprocess
import tempfile
from collections.abc import Sequence

from . import TEMPLATE, StepError


def copy(source: str, target: str) -> None:
    _run("cp", "--archive", "--sparse=always", "--no-target-directory", source, target)


def bind(source: str, target: str) -> None:
    _run("mount", "--bind", source, target)


def flatten(layers: Sequence[str]) -> None:
    """The first layer is the uppermost."""
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as joined:
        # One option for each, since an image can have more layers than one option can name.
        options = [f"lowerdir+={layer}" for layer in (*layers, empty)]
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
            copy(joined, TEMPLATE)
        finally:
            _run("umount", joined)


def _run(*argv: str) -> None:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        raise StepError("".join(done.stderr.splitlines()[:1]) or f"{argv[0]} failed.")
