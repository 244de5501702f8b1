"""Runs the Firecracker tests: on this machine if its KVM works, and else in the emulated host.

python -m tests.support.emulated_host [PYTEST ARGUMENTS]
"""

import os
import signal
import subprocess
import sys

from caisson_vmm.drivers.detect import kvm_problem
from tests.support.emulated_host import FILES, machine
from tests.support.emulated_host.tree import CHECKOUT
from tests.support.installation import CACHE
from tests.support.size import size

SUITES = [file for file, only_full in FILES.items() if size(usual=not only_full, full=True)]
PATIENCE = 3000 + 300 * int(os.environ.get("TESTS_LEDGER_ROUNDS", "0"))


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.chdir(CHECKOUT)
    os.umask(0o022)
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *(sys.argv[1:] or SUITES)]
    command = [*pytest, "-v", "--durations=10"]
    problem = kvm_problem()
    if not problem:
        return subprocess.run(command, env=os.environ | {"CAISSON_VMM_DRIVER": "auto"}).returncode
    print(f"Firecracker is tested in an emulated host, since {problem}.", flush=True)
    # Finds a broken or missing test at once, and leaves pytest's rewritten bytecode to be copied.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    collected = subprocess.run([*pytest, "--collect-only", "-qq"], env=env)
    return collected.returncode or machine.run(command, CACHE.resolve(), PATIENCE)


sys.exit(main())
