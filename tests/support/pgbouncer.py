"""Debian's PgBouncer. All that is not about where it runs is as the package has it."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from caisson_host.installation.postgres import ACCOUNT
from tests.support.installation import wait_for

URL = "postgresql://app:hunter2@127.0.0.1:6432/postgres"


@contextmanager
def pgbouncer(address, **settings):
    """In front of the server at `address`. Use it inside a network namespace."""
    program = shutil.which("pgbouncer", path="/usr/sbin:/usr/bin")
    assert program, "Run `apt-get install pgbouncer`."
    with tempfile.TemporaryDirectory(prefix="caisson-pgbouncer-") as name:
        folder = Path(name)
        shutil.chown(folder, ACCOUNT)
        places = {"logfile": "log", "pidfile": "", "unix_socket_dir": "", "auth_file": "users"}
        # It ends in the section [pgbouncer], where a later line replaces an earlier.
        lines = [Path("/etc/pgbouncer/pgbouncer.ini").read_text()]
        lines += [f"{key} = {value}" for key, value in (places | settings).items()]
        lines += ["[databases]", f"postgres = host={address}", ""]
        (folder / "ini").write_text("\n".join(lines))
        (folder / "users").write_text('"app" "hunter2"\n')
        with subprocess.Popen([program, "--quiet", "ini"], cwd=folder, user=ACCOUNT) as process:

            def listens():
                assert process.poll() is None, (folder / "log").read_text()
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", 6432)) == 0

            try:
                wait_for(listens, "PgBouncer")
                yield
            finally:
                process.kill()
