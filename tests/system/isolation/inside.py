"""Questions about a running service, and for it."""

import os
import signal
from pathlib import Path

from tests.support.installation import wait_for

PROBE = Path(__file__).with_name("probe")


def attempt(installation, service, code):
    """Runs it in the service. Gives `ok` and its `answer`, or else what it raised."""
    folder = Path(installation.env["CAISSON_TEST_FAILPOINTS"])
    (folder / "question").write_text(code)
    (folder / "question").chmod(0o644)
    (folder / "answer").unlink(missing_ok=True)
    os.kill(installation.pid(service), signal.SIGUSR2)
    wait_for((folder / "answer").exists, f"an answer from {service}", 60)
    return (folder / "answer").read_text().strip()


def privileges(pid):
    """The distinct credentials of its threads."""
    found = set()
    names = ("Uid", "Gid", "Groups", "CapInh", "CapPrm", "CapEff", "CapBnd", "NoNewPrivs")
    for status in Path(f"/proc/{pid}/task").glob("*/status"):
        fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
        found.add(tuple(frozenset(fields[name].split()) for name in names))
    return found


def only_those_of(uid):
    ids, none = frozenset([str(uid)]), frozenset(["0" * 16])
    return {(ids, ids, frozenset(), none, none, none, none, frozenset("1"))}
