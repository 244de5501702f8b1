"""A sandbox that lasts only as long as this process, even if the process is killed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from caisson._sync import lease_renewal
from caisson._sync.sandbox import Sandbox
from caisson.cli import output
from caisson.cli.signals import Signals
from caisson.errors import CaissonError


@contextmanager
def leased_sandbox(creation: dict[str, Any], signals: Signals) -> Iterator[Sandbox]:
    """A lifetime, if one is given, takes the place of the lease."""
    seconds = lease_renewal.LEASE_SECONDS if creation["lifetime"] is None else 0
    box = Sandbox.create(**creation, lease=seconds, on_progress=output.note)
    try:
        with lease_renewal.renewing(box._transport.endpoint, box.id, seconds):
            yield box
    finally:
        signals.hold()
        try:
            box.delete()
        except CaissonError as error:
            output.note(f"Could not delete {box.id}; run `caisson rm {box.id}`. {error}")
