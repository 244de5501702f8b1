"""Takes the root out of a tree again, after programs have run in it.

A file that is as it was left gets its old content back. But the programs may have rebuilt a store
from the anchor, or copied one, so those are searched for the root.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from caisson_guest.trust import ROOT, browsers, java
from caisson_guest.trust.formats import efi, firefox, jks, pem, section
from caisson_guest.trust.tree import Editor, State, put, read, state_of

# Where the systems' tools write what they make of the anchors.
_REBUILT = ("/etc/ssl", "/etc/pki", "/etc/ca-certificates", "/var/lib/ca-certificates")
_STORE_NAMES = (".crt", ".pem", ".jks", ".p12", "cacerts", "pkcs11.txt")
# A package that brings the file would have brought the folder, had it not been there.
_PACKAGES_FOLDERS = {
    "/etc/profile.d": "/etc/profile",
    "/etc/skel": "/usr/sbin/useradd",
    "/etc/ssl/certs": "/etc/ssl/openssl.cnf",
    "/etc/sudoers.d": "/etc/sudoers",
    "/usr/local/share/ca-certificates": "/usr/sbin/update-ca-certificates",
}


class Stamp(NamedTuple):
    mtime: int
    # With the inode, it shows any change at all.
    ctime: int
    inode: int


class Record(NamedTuple):
    """An editor's work, as plain data that can be stored."""

    root: bytes
    before: dict[str, State]
    after: dict[str, State]
    times: dict[str, int | None]
    stamps: dict[str, tuple[int, ...]]


def record_of(editor: Editor, root_pem: bytes) -> Record:
    (root,) = pem.certificates(root_pem)
    stamps: dict[str, tuple[int, ...]] = {path: tuple(_stamp(path)) for path in editor.times}
    return Record(root, editor.before, editor.after, editor.times, stamps)


def remove(record: Record, written: Iterable[str] = ()) -> set[str]:
    """`written` are files that the programs wrote. Gives the paths that they never touched."""
    now = {path: _stamp(path) for path in record.stamps}
    untouched = {path for path, stamp in now.items() if stamp == record.stamps[path]}
    suspects = {*browsers.module_lists(), *(p for p in written if p.endswith(_STORE_NAMES))}
    for path, state in record.after.items():
        if path in untouched or _holds(path, state):
            put(path, record.before[path])
        else:
            suspects.add(path)
    rebuilt = [] if untouched.issuperset(record.after) else _files_in(_REBUILT)
    links = {path: os.path.realpath(path) for path in rebuilt if os.path.islink(path)}
    gone = {path for path, state in record.before.items() if state is None}
    for path in suspects.union(rebuilt):
        if _scrub(path, record.root, keep_empty=record.before.get(path) is not None):
            gone.add(path)
    for link, target in links.items():
        if target in gone and not os.path.exists(target):
            os.unlink(link)
    _restore_folders_and_times(record, now)
    return untouched


def without_root(content: bytes, root: bytes) -> bytes:
    """Any kind of store, without what was added to it."""
    try:
        if content.startswith(efi.MAGIC):
            return efi.without_root(content, root)
        if content.startswith(jks.MAGIC) or root in content:
            return java.without_root(content, root)
        if content.lstrip().startswith(b"{"):
            return firefox.without_root(content, ROOT)
    except ValueError:
        return content
    return pem.without_root(section.without(content), root)


def _scrub(path: str, root: bytes, keep_empty: bool) -> bool:
    """Says whether it held nothing else, and is gone."""
    try:
        content = b"" if os.path.islink(path) else read(path)
    except OSError:
        return False
    if (rest := without_root(content, root)) == content:
        return False
    if rest or keep_empty:
        put(path, rest)
        return False
    os.unlink(path)
    # In the home of an account that was made from the skeleton.
    if path.endswith("/.pki/nssdb/pkcs11.txt"):
        with suppress(OSError):
            os.rmdir(database := os.path.dirname(path))
            os.rmdir(os.path.dirname(database))
    return True


def _restore_folders_and_times(record: Record, now: dict[str, Stamp]) -> None:
    for path in sorted(record.times, reverse=True):
        with suppress(OSError):
            if (mtime := record.times[path]) is not None:
                if now[path].mtime == Stamp(*record.stamps[path]).mtime:
                    os.utime(path, ns=(mtime, mtime), follow_symlinks=False)
            elif not os.path.exists(_PACKAGES_FOLDERS.get(path, "")):
                os.rmdir(path)


def _files_in(folders: Iterable[str]) -> list[str]:
    walks = (each for top in folders for each in os.walk(os.path.realpath(top)))
    return [os.path.join(folder, name) for folder, _, names in walks for name in names]


def _holds(path: str, state: State) -> bool:
    with suppress(OSError):
        return state_of(path) == state
    return False


def _stamp(path: str) -> Stamp:
    with suppress(OSError):
        status = os.lstat(path)
        return Stamp(status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return Stamp(0, 0, 0)
