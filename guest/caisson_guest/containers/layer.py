"""The upper folder of a build step's overlayfs, which becomes a layer of the image."""

import os
from collections.abc import Collection
from contextlib import suppress


def upper_folder(mountinfo: str, root: str) -> str | None:
    """Of the overlay that is mounted on `root`, by proc_pid_mountinfo(5)."""
    for line in reversed(mountinfo.splitlines()):
        fields = line.split(" ")
        if fields[4:5] == [root]:
            options = fields[-1].split(",") if fields[-3] == "overlay" and fields[3] == "/" else []
            paths = (each[len("upperdir=") :] for each in options if each.startswith("upperdir=/"))
            return next(paths, None)
    return None


def paths_in(upper: str) -> set[str]:
    """As the container sees them."""
    walk = os.walk(upper)
    return {
        f"{top[len(upper) :]}/{name}" for top, folders, files in walk for name in folders + files
    }


def drop_copies(upper: str, paths: Collection[str]) -> None:
    """Removes files that were copied up and are as they were, or each layer would hold them.

    overlayfs is not told, which does no harm, as the step has ended.
    """
    for path in sorted(paths, reverse=True):
        # No link of the step's may lead out of the folder.
        if path != "/" and os.path.realpath(os.path.dirname(copy := upper + path)) == (
            os.path.dirname(copy)
        ):
            with suppress(OSError):
                (os.rmdir if os.path.isdir(copy) and not os.path.islink(copy) else os.unlink)(copy)
