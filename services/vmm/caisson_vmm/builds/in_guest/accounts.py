"""The image's accounts. Its files are edited directly, since it may have no `useradd`."""

import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

from . import StepError

_FIRST_ID = 1000
_NAME = re.compile(r"[A-Za-z_][\w.-]{0,31}", re.ASCII)


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str


def find(user: str) -> Account:
    """Takes `user` or `user:group`. A number needs no record."""
    name, _, group = (user or "root").partition(":")
    record = _record("passwd", name)
    if not record and not name.isdecimal():
        raise StepError(f"The image has no user {name!r}. Add it in an earlier step.")
    name, _, uid, gid, _, home, _ = record or [name, "", name, "0", "", "/", ""]
    if group:
        return Account(name, int(uid), _group_id(group), [], home or "/")
    groups = [int(each[2]) for each in _records("group") if name in each[3].split(",")]
    return Account(name, int(uid), int(gid), groups, home or "/")


def adapt(user: str, path: str) -> None:
    """Gives an image what Caisson expects of any template, and its own user and folder."""
    os.chown("/", 0, 0)
    os.chmod("/", 0o755)
    for folder, mode in (("/etc", 0o755), ("/root", 0o700), ("/tmp", 0o1777)):
        if not os.path.lexists(folder):
            os.mkdir(folder)
            os.chmod(folder, mode)
    if not _record("passwd", "root"):
        _append("passwd", "root:x:0:0::/root:/bin/sh")
        _append("group", "root:x:0:")
    require(user, create=False)
    os.makedirs(path, exist_ok=True)


def add_default_user() -> None:
    """After the steps, which may want its name or its id for an account of their own."""
    require("user", create=True)
    if not os.path.lexists("/home/user"):
        _make_home("user")


def require(user: str, create: bool) -> None:
    """The agent runs commands only for accounts on record, so a bare number gets a record."""
    name = user.partition(":")[0]
    if not _record("passwd", name):
        if name.isdecimal():
            _append("passwd", f"uid{name}:x:{name}:{find(user).gid}::/:/bin/sh")
        elif create:
            _add(name)
    find(user)


def _add(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise StepError(f"{name!r} cannot be a user's name. Use letters, digits, '_' and '-'.")
    taken = {int(each[2]) for file in ("passwd", "group") for each in _records(file)}
    uid = next(number for number in itertools.count(_FIRST_ID) if number not in taken)
    if not _record("group", name):
        _append("group", f"{name}:x:{uid}:")
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    _append("passwd", f"{name}:x:{uid}:{_group_id(name)}::/home/{name}:{shell}")
    if os.path.exists("/etc/shadow"):
        _append("shadow", f"{name}:*:::::::")
    _make_home(name)
    # In case sudo is there, or is installed later. It ignores files with a dot in their name.
    rule = Path("/etc/sudoers.d", name.replace(".", "_"))
    rule.parent.mkdir(exist_ok=True)
    rule.write_text(f"Defaults !fqdn\n{name} ALL=(ALL:ALL) NOPASSWD: ALL\n")
    rule.chmod(0o440)


def _make_home(name: str) -> None:
    account = find(name)
    os.makedirs(f"/home/{name}", exist_ok=True)
    os.chown(f"/home/{name}", account.uid, account.gid)


def _group_id(group: str) -> int:
    if record := _record("group", group):
        return int(record[2])
    if group.isdecimal():
        return int(group)
    raise StepError(f"The image has no group {group!r}. Add it in an earlier step.")


def _record(file: str, name: str) -> list[str] | None:
    return next((each for each in _records(file) if name in (each[0], each[2])), None)


def _records(file: str) -> list[list[str]]:
    path = Path("/etc", file)
    lines = os.fsdecode(path.read_bytes()).split("\n") if path.is_file() else []
    width, ids = (7, slice(2, 4)) if file == "passwd" else (4, slice(2, 3))
    records = (line.strip().split(":") for line in lines)
    return [each for each in records if len(each) == width and all(map(str.isdecimal, each[ids]))]


def _append(file: str, line: str) -> None:
    with open(f"/etc/{file}", "ab+") as opened:
        opened.seek(0)
        unfinished = opened.read()[-1:] not in (b"", b"\n")
        opened.write(b"\n" * unfinished + f"{line}\n".encode())
