"""Lends a container's files the gateway's root, for as long as the container runs."""

import marshal
import os
from collections.abc import Mapping
from functools import partial

from caisson_guest.containers import layer
from caisson_guest.trust import ROOT, adding, removing
from caisson_guest.trust.tree import Editor, inside


def _may_make(command: str, is_step: bool, folder: str) -> bool:
    """A folder must not be in the way of the command's own `mkdir`, or of a clone into a home."""
    if ROOT.startswith(f"{folder}/") or folder.startswith(os.path.dirname(ROOT)):
        return True
    return folder not in command and not (
        is_step and folder.endswith("/.pki") and not os.listdir(os.path.dirname(folder))
    )


def lend(
    root: str, env: Mapping[str, str], command: str, journal: str, is_step: bool
) -> Mapping[str, str]:
    """Gives the gateway's variables. If it fails, the journal still says what to take back."""
    trust, editor = adding.installed(), Editor(partial(_may_make, command, is_step))
    upper = None
    if is_step:
        with open("/proc/self/mountinfo", errors="surrogateescape") as mounts:
            upper = layer.upper_folder(mounts.read(), root)
    upper = upper and os.path.realpath(upper)
    earlier = layer.paths_in(upper) if upper else set()
    with open(journal, "wb") as file, inside(root):
        try:
            return adding.add(trust, env, editor)
        finally:
            record = removing.record_of(editor, trust.root_pem)
            marshal.dump((root, upper, earlier, tuple(record)), file)


def take_back(journal: str) -> None:
    """Does nothing if nothing was lent."""
    try:
        with open(journal, "rb") as file:
            os.unlink(journal)
            root, upper, earlier, fields = marshal.load(file)
    except (FileNotFoundError, EOFError):
        return
    written = layer.paths_in(upper) - earlier if upper else set()
    with inside(root):
        untouched = removing.remove(removing.Record(*fields), written)
    if upper:
        layer.drop_copies(upper, untouched - earlier)
