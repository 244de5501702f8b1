"""The template's users and groups.

The files are read directly, since libc's lookup would load the template's own NSS libraries, which
may be for another libc, into the agent.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.system import linux

DEFAULT_USER = "user"
_MAX_FILE_BYTES = 4 * 1024 * 1024
_MAX_ID = 2**32 - 2


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    shell: str

    def resolve(self, path: str) -> str:
        """Makes a path absolute. Relative ones, and `~`, start at the home folder."""
        if "\0" in path:
            raise AgentError(errors.INVALID_ARGUMENT, "A path cannot contain a NUL character.")
        if path == "~" or path.startswith("~/"):
            path = "." + path[1:]
        # `..` stays, because what it means depends on symbolic links.
        parts = os.path.join(self.home, path).split("/")
        return "/" + "/".join(part for part in parts if part not in ("", "."))


class Accounts:
    def __init__(self, passwd: str, group: str) -> None:
        self._group_names: dict[int, str] = {}
        self._gids: dict[str, int] = {}
        memberships: dict[str, list[int]] = {}
        for name, _, gid, members in _records(group, 4):
            if _is_id(gid):
                self._group_names.setdefault(int(gid), name)
                self._gids.setdefault(name, int(gid))
                for member in members.split(","):
                    memberships.setdefault(member, []).append(int(gid))
        self._by_name: dict[str, Account] = {}
        self._by_uid: dict[int, Account] = {}
        # Root comes last as well, so that a sandbox with a ruined passwd file can be repaired.
        for name, _, uid, gid, _, home, shell in _records(passwd + "\nroot::0:0::/root:", 7):
            if _is_id(uid) and _is_id(gid):
                groups = tuple(dict.fromkeys([int(gid), *memberships.get(name, ())]))
                account = Account(name, int(uid), int(gid), groups, home or "/", shell or "/bin/sh")
                self._by_name.setdefault(name, account)
                self._by_uid.setdefault(account.uid, account)

    def find(self, user: str) -> Account:
        """Takes a name or a uid. As in Docker, `:group` after it replaces all of its groups."""
        user, _, group = (user or DEFAULT_USER).partition(":")
        account = self._by_name.get(user) or (_is_id(user) and self._by_uid.get(int(user)))
        if not account:
            raise AgentError(
                errors.UNKNOWN_USER,
                f"The sandbox has no user {user[:100]!r}. Name one from its /etc/passwd.",
            )
        if not group:
            return account
        if (gid := int(group) if _is_id(group) else self._gids.get(group)) is None:
            raise AgentError(
                errors.UNKNOWN_USER,
                f"The sandbox has no group {group[:100]!r}. Name one from its /etc/group.",
            )
        return account._replace(gid=gid, groups=(gid,))

    def user_name(self, uid: int) -> str:
        return self._by_uid[uid].name if uid in self._by_uid else str(uid)

    def group_name(self, gid: int) -> str:
        return self._group_names.get(gid, str(gid))


def current() -> Accounts:
    return _load(file_version("/etc/passwd"), file_version("/etc/group"))


@contextmanager
def acting_as(account: Account) -> Iterator[None]:
    """Gives this thread the account's rights, and no more. Never await in the block."""
    try:
        linux.set_thread_identity(account.uid, account.gid, account.groups)
        yield
    finally:
        linux.restore_thread_identity()


def _records(text: str, width: int) -> Iterator[list[str]]:
    for line in text.split("\n"):
        fields = line.strip().split(":")
        if len(fields) == width and fields[0] and "\0" not in line:
            yield fields


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _MAX_ID


def file_version(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


@lru_cache(maxsize=1)
def _load(*_versions: object) -> Accounts:
    return Accounts(read_text("/etc/passwd"), read_text("/etc/group"))


def read_text(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return file.read(_MAX_FILE_BYTES).decode(errors="replace")
