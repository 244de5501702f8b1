"""Runs the tests that need systemd, in an emulated host that is made for the run.

    python -m tests.support.systemd_host [PYTEST ARGUMENTS]
    python -m tests.support.systemd_host --hold

`--hold` runs no test. It keeps the host up, and prints a variable. With that set, the first form
uses the same host, and `--run SCRIPT` runs a script there as root, also during a test.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.emulated_host.tree import CHECKOUT
from tests.support.systemd_host import FILES, machine
from tests.support.systemd_host.shell import FOLDER_VARIABLE, Shell


def run_tests(arguments):
    # Each test goes on from the one before, and every script has a time limit of its own.
    options = ["-p", "no:cacheprovider", "-v", "-x", "--durations=0", "--timeout=0"]
    return subprocess.run([sys.executable, "-m", "pytest", *options, *arguments]).returncode


def main(arguments):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.chdir(CHECKOUT)
    os.umask(0o022)
    if arguments[:1] == ["--run"]:
        shell = Shell(Path(os.environ[FOLDER_VARIABLE], machine.SPARE_PORT))
        status, output = shell.attempt(" ".join(arguments[1:]))
        print(output, end="")
        return status
    if FOLDER_VARIABLE in os.environ:
        return run_tests(arguments or FILES)
    with (
        tempfile.TemporaryDirectory(prefix="caisson-systemd-host-", dir="/var/tmp") as folder,
        machine.running(Path(folder)) as qemu,
    ):
        if arguments == ["--hold"]:
            print(f"export {FOLDER_VARIABLE}={folder}", flush=True)
            return qemu.wait()
        os.environ[FOLDER_VARIABLE] = folder
        return run_tests(arguments or FILES)


sys.exit(main(sys.argv[1:]))
