"""E2B's SDK against the replicas, with the variables of `caisson env`."""

import subprocess
import sys

from tests.support.e2b_clients.environments import python_packages
from tests.support.installation import PATIENCE
from tests.support.size import only_full

# Before a test enters the cluster's network, which has no way out.
PACKAGES = python_packages("new")
PROGRAM = """
import sys, urllib.request
from e2b import Sandbox

box = Sandbox.create(timeout=900)
box.files.write("/dev/shm/note", "kept")
box.pause(request_timeout=300)
other = {"api_url": sys.argv[1], "sandbox_url": sys.argv[1], "request_timeout": 300}
box = Sandbox.connect(box.sandbox_id, **other)
print(box.commands.run("cat /dev/shm/note").stdout)
print(urllib.request.urlopen(box.download_url("/dev/shm/note")).read().decode())
box.kill()
"""


@only_full
def test_a_sandbox_of_one_replica_is_resumed_and_read_through_the_other(cluster):
    script = f'{cluster.cli("env").stdout}exec "$@"'
    program = [sys.executable, "-S", "-P", "-c", PROGRAM, cluster.urls[1]]
    result = subprocess.run(
        ["sh", "-s", *program],
        input=script,
        env={"PYTHONPATH": str(PACKAGES)},
        capture_output=True,
        text=True,
        timeout=3 * PATIENCE,
    )
    assert result.stdout == "kept\nkept\n", result.stderr
