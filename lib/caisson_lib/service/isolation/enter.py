"""Takes a service that root has started and imported into its own view and user."""

import asyncio
import os
import pwd
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import uvloop

from caisson_lib.base.failpoints import FAILPOINTS
from caisson_lib.base.home import ROOT, SOCKET, Home
from caisson_lib.service.isolation import user
from caisson_lib.service.isolation.helper import COLLECTOR
from caisson_lib.service.isolation.helper_client import Helper
from caisson_lib.service.isolation.needs import needs_of
from caisson_lib.service.isolation.view import View
from caisson_lib.settings import Settings


def isolate(service: str, settings: Settings, own_files: Sequence[Path]) -> None:
    """Call `user.finish` once the service listens."""
    if len(os.listdir("/proc/self/task")) > 1:
        raise OSError(0, "an import has started a thread, which would stay root")
    home, account = settings.home, pwd.getpwuid(0)
    # The database's driver would look for these in an account, which the new user lacks.
    os.environ.setdefault("HOME", account.pw_dir)
    os.environ.setdefault("USER", account.pw_name)
    os.umask(0o022)
    needs, uid = needs_of(service, settings, os.environ), home.uid(service)
    may_bind = user.needs_privilege(needs.ports)
    if own_files:
        home.state(service).mkdir(mode=0o700, exist_ok=True)
    link = home.runtime / f"{service}.sock"
    link.unlink(missing_ok=True)
    link.symlink_to(home.socket_folder(service, ROOT) / SOCKET)
    (scratch := home.runtime / "view").mkdir(exist_ok=True)
    collector = _collector_socket(settings.otlp_endpoint)
    helper = Helper(own_files, needs.sockets, collector)

    view = View(scratch)
    view.add_code()
    view.hide(home.path)
    view.folder(home.state(service))
    _add_sockets(view, home, service)
    if needs.private_database:
        (home.runtime / "postgres").mkdir(exist_ok=True)
        view.share(home.runtime / "postgres")
    if FAILPOINTS and os.path.isdir(FAILPOINTS):
        view.share(Path(FAILPOINTS), writable=True)
    files, folders = _places(view, [*needs.files, *own_files]), _places(view, needs.folders)
    if collector:
        for place in _places(view, [Path(collector)]):
            view.link(Path(place), Path(COLLECTOR))
    for folder in folders:
        view.folder(Path(folder))
    helper.begin(uid, view.root, files, folders)
    view.enter(home.path)
    user.become(uid, may_bind)
    Helper.current = helper


def _collector_socket(endpoint: str) -> str:
    scheme, _, path = endpoint.partition(":")
    return path.removeprefix("//") if scheme == "unix" else ""


def _add_sockets(view: View, home: Home, service: str) -> None:
    for folder in home.sockets.iterdir():
        callee, caller = folder.name.split(".")
        if service in (callee, caller):
            view.share(folder, writable=service == callee)
        if service == caller:
            view.link(home.runtime / f"{callee}.sock", folder / SOCKET)


def _places(view: View, paths: Iterable[Path]) -> dict[str, str]:
    """Where the copy of each goes, so that the service finds it under the name that it has."""
    places = {}
    for path in map(Path.absolute, paths):
        place = path.resolve() if view.is_shared(path) else path
        if not view.is_shared(place):
            view.folder(place.parent)
            places[os.path.normpath(place)] = str(path)
    return places


class Loop(uvloop.Loop):
    """asyncpg takes no connected socket, so its loop asks the helper for one."""

    async def create_unix_connection(  # type: ignore[override]
        self, factory: Any, path: str | None = None, **options: Any
    ) -> Any:
        if (helper := Helper.current) and path and path in helper.sockets:
            connected: socket.socket = await asyncio.to_thread(helper.connect, path)
            path, options["sock"] = None, connected
        return await super().create_unix_connection(factory, path, **options)
