"""The private PostgreSQL, on the socket that `caisson_lib.database.database_url` names.

PostgreSQL refuses to run as root, yet the folders above its data and its socket are root's alone.
So it runs in a mount namespace of its own, where those two appear under an empty /run. The process
that `command` starts becomes the postmaster; SIGINT stops it cleanly.
"""

import fcntl
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

from caisson_host.installation import database_roles
from caisson_lib.base.files import sync_path
from caisson_lib.base.home import Home

ACCOUNT = "postgres"
_RELEASES = Path("/usr/lib/postgresql")
_STATE = Path("/run/state")
_SOCKETS = Path("/run/sockets")
_LOGINS = Path("/run/logins")
_OF_ETC = (Path("/etc/ld.so.cache"), Path("/etc/localtime"))
_OPTIONS = {
    "listen_addresses": "",
    "unix_socket_directories": _SOCKETS,
    "hba_file": _LOGINS / "hba",
    "ident_file": _LOGINS / "ident",
    # Unlike files in /dev/shm, these segments vanish with the IPC namespace, even after kill -9.
    "dynamic_shared_memory_type": "sysv",
    "shared_buffers": "64MB",
    "max_wal_size": "256MB",
    "jit": "off",
    "log_checkpoints": "off",
    # A failed statement's values may be private.
    "log_error_verbosity": "terse",
}


class PostgresMissingError(Exception):
    """The message names the package to install."""


def programs(home: Home) -> Path:
    """The programs of the release that made the data, or of the newest if there is no data."""
    installed = {path.parts[-3]: path.parent for path in _RELEASES.glob("*/bin/initdb")}
    stamp = home.state("postgres") / "data/PG_VERSION"
    if os.path.exists(stamp):
        release = stamp.read_text().strip()
        if release not in installed:
            raise PostgresMissingError(
                f"{stamp.parent} was made by PostgreSQL {release}, which is not installed. "
                f"Run `apt-get install postgresql-{release}`."
            )
        return installed[release]
    if not installed:
        raise PostgresMissingError(
            "PostgreSQL is not installed. Run `apt-get install postgresql`, or set database_url."
        )
    return installed[max(installed, key=float)]


def command(home: Home) -> list[str]:
    isolate = ["unshare", "--mount", "--ipc", "--propagation=slave"]
    return [*isolate, sys.executable, "-P", "-m", __name__, str(home.path)]


def accepts_connections(home: Home) -> bool:
    probe = [str(programs(home) / "pg_isready"), "--quiet", "--username=caisson"]
    where = [f"--host={home.runtime}/postgres", "--port=5432", "--dbname=postgres"]
    return subprocess.run([*probe, *where]).returncode == 0


def _take_ownership(folder: Path, account: pwd.struct_passwd) -> None:
    """Also covers data restored from a host on which the account had another uid."""
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != account.pw_uid:
        for path in (*folder.rglob("*"), folder):
            os.lchown(path, account.pw_uid, account.pw_gid)


def _expose(folders: dict[Path, Path]) -> None:
    sources = {target: os.open(source, os.O_PATH) for target, source in folders.items()}
    mount = ["mount", "--no-mtab", "--no-canonicalize"]
    subprocess.run([*mount, "-t", "tmpfs", "-o", "mode=755,size=16m", "tmpfs", "/run"], check=True)
    for target, source in sources.items():
        target.mkdir()
        bind = [*mount, "--bind", f"/proc/self/fd/{source}", str(target)]
        subprocess.run(bind, pass_fds=[source], check=True)


def _write_logins(files: dict[str, str]) -> None:
    _LOGINS.mkdir()
    for name, text in files.items():
        (_LOGINS / name).write_text(text)
    for path in filter(Path.exists, _OF_ETC):
        shutil.copy(path, _LOGINS, follow_symlinks=False)
    # All of /etc: a mount on its passwd would end when the host replaced that, as `useradd` does.
    subprocess.run(["mount", "--no-mtab", "--bind", _LOGINS, "/etc"], check=True)


def _initialise(initdb: Path, data: Path) -> None:
    staging = data.with_suffix(".draft")
    shutil.rmtree(staging, ignore_errors=True)
    # The server is given other rules than these at each start.
    options = ["--username=caisson", "--auth=reject", "--encoding=UTF8", "--locale=C"]
    subprocess.run(
        [initdb, *options, "--data-checksums", staging],
        env={},
        stdout=subprocess.DEVNULL,
        close_fds=False,
        check=True,
    )
    staging.rename(data)
    sync_path(data.parent)


def _become_postmaster(home: Home) -> None:
    folder = programs(home)
    account = pwd.getpwnam(ACCOUNT)
    home.prepare()
    folders = {_STATE: home.state("postgres"), _SOCKETS: home.runtime / "postgres"}
    for path in folders.values():
        _take_ownership(path, account)
    # Every backend inherits this lock, so getting it proves that none of a killed server is left.
    lock = os.open(home.state("postgres"), os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.set_inheritable(lock, True)
    # A service reaches it through a mount of its own.
    folders[_SOCKETS].chmod(0o755)
    os.umask(0o022)
    _expose(folders)
    _write_logins(database_roles.login_files(home, account.pw_uid))
    os.chdir(_STATE)
    os.setgroups([])
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)
    data = _STATE / "data"
    if not data.exists():
        _initialise(folder / "initdb", data)
    # PostgreSQL would refuse to start if the pid in these had been given to another process.
    for stale in (data / "postmaster.pid", *_SOCKETS.glob(".*.lock")):
        stale.unlink(missing_ok=True)
    options = [f"--{name}={value}" for name, value in _OPTIONS.items()]
    subprocess.run(
        [folder / "postgres", "--single", f"-D{data}", *options, "--exit_on_error=on", "postgres"],
        input=database_roles.statements().encode(),
        env={},
        stdout=subprocess.DEVNULL,
        close_fds=False,
        check=True,
    )
    os.execve(folder / "postgres", [f"{folder}/postgres", f"-D{data}", *options], {})


if __name__ == "__main__":
    try:
        _become_postmaster(Home(Path(sys.argv[1])))
    except PostgresMissingError as error:
        sys.exit(str(error))
