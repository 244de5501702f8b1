"""A sandbox that lasts only as long as this process, even if the process is killed."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from caisson._sync.sandbox import Sandbox
from caisson.cli import output
from caisson.cli.signals import Signals
from caisson.errors import CaissonError

LEASE_SECONDS = 15 * 60
RENEWAL_SECONDS = 3 * 60


@contextmanager
def leased_sandbox(creation: dict[str, Any], signals: Signals) -> Iterator[Sandbox]:
    """Unless given a lifetime, the sandbox gets a short one that is pushed back again and again."""
    renews = creation["lifetime"] is None
    creation = {**creation, "lifetime": LEASE_SECONDS} if renews else creation
    finished = threading.Event()
    box = Sandbox.create(**creation, on_progress=output.note)
    try:
        if renews:
            threading.Thread(target=_renew, args=(box, finished), daemon=True).start()
        yield box
    finally:
        signals.hold()
        finished.set()
        try:
            box.delete()
        except CaissonError as error:
            output.note(f"Could not delete {box.id}; run `caisson rm {box.id}`. {error}")


def _renew(box: Sandbox, finished: threading.Event) -> None:
    # Wall time, since the monotonic clock stops while a laptop sleeps and the server's does not.
    born = time.time()
    while not finished.wait(RENEWAL_SECONDS):
        with suppress(CaissonError):
            box.set_timers(lifetime=max(time.time() - born, 0) + LEASE_SECONDS)
