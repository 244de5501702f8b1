"""`cp`."""

import os
import posixpath
import re
import sys
from pathlib import Path

import click

from caisson._sync.sandbox import Sandbox
from caisson.cli import output
from caisson.errors import IncompleteCopyError, PathNotFoundError

# An id is longer than a Windows drive letter.
_REMOTE = re.compile(r"([a-z0-9]{2,}):(.*)", re.DOTALL)
_MAX_LINKS = 40


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST")
@click.option("-u", "--user", default="", metavar="NAME", help="Act as this user (user).")
@click.option("-r", "--recursive", is_flag=True, hidden=True, expose_value=False)
def cp(source: str, destination: str, user: str) -> None:
    """Copy a file or folder into or out of a sandbox. Write ID:PATH on one side.

    As with cp, a DST that is a folder, or that ends in /, takes SRC under its own name, and
    SRC/. means a folder's contents. `-` is stdin or stdout.
    """
    inside, outside = _REMOTE.fullmatch(source), _REMOTE.fullmatch(destination)
    try:
        if inside and not outside:
            _download(Sandbox.connect(inside[1]), inside[2] or ".", destination, user)
        elif outside and not inside:
            _upload(Sandbox.connect(outside[1]), source, outside[2] or ".", user)
        else:
            raise click.UsageError(
                "Write exactly one side as ID:PATH. Start a local name that has a colon with ./"
            )
    except IncompleteCopyError as error:
        for name, reason in error.skipped.items():
            output.note(f"left out {name!r}: {reason}")
        sys.exit(1)


def _own_name(path: str) -> str:
    """The name that a path keeps inside a folder. Empty if it stands for its contents."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


def _upload(box: Sandbox, source: str, destination: str, user: str) -> None:
    if source == "-":
        box.files.write(destination, sys.stdin.buffer, user=user)
        return
    if destination.endswith("/") or _is_folder(box, destination, user):
        destination = posixpath.join(destination, _own_name(source.replace(os.sep, "/")))
    box.files.upload(source, destination, user=user)


def _is_folder(box: Sandbox, path: str, user: str) -> bool:
    try:
        info = box.files.stat(path, user=user)
        for _ in range(_MAX_LINKS):
            if info.type != "symlink":
                break
            target = posixpath.join(posixpath.dirname(info.path), info.symlink_target)
            info = box.files.stat(target, user=user)
    except PathNotFoundError:
        return False
    return info.type == "folder"


def _download(box: Sandbox, source: str, destination: str, user: str) -> None:
    if destination == "-":
        for chunk in box.files.stream(source, user=user):
            sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
        return
    local = Path(destination)
    # The name comes from the command line, never from the guest.
    if (destination.endswith(("/", os.sep)) or local.is_dir()) and (name := _own_name(source)):
        local /= name
        if local.is_symlink():
            raise FileExistsError(f"{local} is a link, and might lead elsewhere. Remove it first.")
    box.files.download(source, local, user=user)
