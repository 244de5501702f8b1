"""Copies uploaded files into the image."""

import os
from typing import BinaryIO

from . import StepError, accounts, entries


def copy(stream: BinaryIO, source: str, destination: str, owner: str, mode: int | None) -> None:
    """`destination` is absolute, or starts with `~user/`."""
    account, destination = accounts.find(owner), _absolute(destination)
    source, found = entries.rooted(source), False

    def target(name: str) -> str:
        return os.path.join(destination, os.path.relpath(entries.rooted(name), source))

    with entries.reading(stream) as archive:
        for member in entries.members(archive):
            name = entries.rooted(member.name)
            if os.path.commonpath([name, source]) != source:
                continue
            found, path = True, target(name)
            if name == source and not member.isdir():
                inside = destination.endswith(("/", "/.")) or os.path.isdir(destination)
                path = os.path.join(destination, os.path.basename(name)) if inside else destination
            _make_folders(os.path.dirname(path), account)
            if os.path.isdir(path):
                # A folder that is there already, or a link to one, stays as it is.
                if not member.isdir():
                    raise StepError(f"{path} is a folder, so a file cannot be copied over it.")
            elif entries.write(archive, member, path, target):
                permissions = member.mode if mode is None else mode
                entries.set_permissions(path, account.uid, account.gid, permissions)
    if source != "/" and not found:
        raise StepError(f"The upload has no {source[1:]!r}.")
    if not found:
        _make_folders(destination, account)


def make_workdir(path: str, user: str) -> None:
    _make_folders(_absolute(path), accounts.find(user))


def _absolute(path: str) -> str:
    first, slash, rest = path.partition("/")
    return accounts.find(first[1:]).home + slash + rest if first else path


def _make_folders(path: str, account: accounts.Account) -> None:
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path), account)
        os.makedirs(path, exist_ok=True)
        os.chown(path, account.uid, account.gid)
