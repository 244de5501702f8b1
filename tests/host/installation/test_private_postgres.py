"""Who logs in to the private PostgreSQL, while the host's accounts change."""

import os
import shutil
import subprocess

import pytest

from caisson_host.installation import postgres as private
from tests.support.postgres import Postgres

pytestmark = pytest.mark.postgres


def login(home, service, role):
    # The folders above the socket are root's alone.
    folder = os.open(home.runtime / "postgres", os.O_PATH)
    command = [private.programs(home) / "psql", "-XAt", f"-h/proc/self/fd/{folder}", f"-U{role}"]
    command += "-cSELECT current_user", "postgres"
    try:
        options = {"cwd": "/", "env": {}, "user": home.uid(service), "pass_fds": [folder]}
        done = subprocess.run(command, capture_output=True, text=True, **options)
    finally:
        os.close(folder)
    return (done.stdout or done.stderr).strip()


def test_a_service_still_logs_in_after_the_host_replaces_its_passwd(tmp_path, monkeypatch):
    """As `useradd` does. That ends every mount on the old file, in any namespace."""
    (etc := tmp_path / "etc").mkdir()
    etc.chmod(0o755)
    for name in ("ld.so.cache", "passwd"):
        shutil.copy(f"/etc/{name}", etc)
    with_etc = ["unshare", "--mount", "sh", "-c", 'mount -n --bind "$0" /etc && exec "$@"', etc]
    command = private.command
    monkeypatch.setattr(private, "command", lambda home: [*with_etc, *command(home)])
    with Postgres() as server:
        assert login(server.home, "vault", "caisson_vault") == "caisson_vault"
        shutil.copy(etc / "passwd", etc / "passwd+")
        (etc / "passwd+").replace(etc / "passwd")
        assert login(server.home, "vault", "caisson_vault") == "caisson_vault"
        assert "authentication failed" in login(server.home, "scheduler", "caisson_vault")
