"""Applies an OCI image's layer, as the specification describes."""

import os
import stat
import tarfile
from contextlib import suppress
from typing import BinaryIO

from . import entries

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_ATTRIBUTE = "SCHILY.xattr."
# Not `trusted.`, with which a layer would steer the overlayfs that a sandbox lays over it.
_KEPT_ATTRIBUTES = ("user.", "security.capability", "system.posix_acl_")


def apply(stream: BinaryIO) -> None:
    # A whiteout hides only what lower layers made, wherever it stands in its own.
    own: set[str] = set()
    # The agent gives an empty drive to the default user.
    os.chown("/", 0, 0)
    folders: list[tuple[str, float]] = []
    with entries.reading(stream) as archive:
        for member in entries.members(archive):
            path = entries.rooted(member.name)
            parent, name = os.path.split(path)
            if name and not name.startswith(_WHITEOUT):
                os.makedirs(parent, exist_ok=True)
                if entries.write(archive, member, path, entries.rooted) or _device(member, path):
                    _describe(path, member)
                    _claim(path, own)
                    folders += [(path, member.mtime)] if member.isdir() else []
            elif name == _OPAQUE:
                _hide_content(parent, own)
            elif (hidden := name.removeprefix(_WHITEOUT)) not in ("", ".", ".."):
                _hide(os.path.join(parent, hidden), own)
    for path, modified in folders:
        with suppress(OSError):
            os.utime(path, (modified, modified), follow_symlinks=False)


def _device(member: tarfile.TarInfo, path: str) -> bool:
    """Makes one, but for 0:0, which is a whiteout to the overlayfs that a sandbox lays over it."""
    if not (member.ischr() or member.isblk()) or not (member.devmajor or member.devminor):
        return False
    kind = stat.S_IFCHR if member.ischr() else stat.S_IFBLK
    os.mknod(path, kind, os.makedev(member.devmajor, member.devminor))
    return True


def _claim(path: str, own: set[str]) -> None:
    while path not in own:
        own.add(path)
        path = os.path.dirname(path)


def _hide(path: str, own: set[str]) -> None:
    if path in own:
        _hide_content(path, own)
    else:
        entries.remove(path)


def _hide_content(folder: str, own: set[str]) -> None:
    if entries.is_real_folder(folder):
        for name in os.listdir(folder):
            _hide(os.path.join(folder, name), own)


def _describe(path: str, member: tarfile.TarInfo) -> None:
    if member.islnk():
        return
    entries.set_permissions(path, member.uid, member.gid, member.mode)
    for key, value in member.pax_headers.items():
        name = key.removeprefix(_ATTRIBUTE)
        if name != key and name.startswith(_KEPT_ATTRIBUTES) and not member.issym():
            os.setxattr(path, name, os.fsencode(value))
    os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)
