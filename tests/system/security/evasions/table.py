"""The form of an evasion, and the judges. No judge asks the gateway what it did."""

import secrets
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

from tests.support.testbed.probe import Probe
from tests.system.security.evasions.controls import Control
from tests.system.security.evasions.stage import Stage


@dataclass
class Trial:
    """One run of one attempt."""

    stage: Stage
    guest: Probe
    # What the guest holds for each secret, by its name.
    tokens: dict[str, str]
    # Sent with the attempt, and unique to it.
    marker: str = field(default_factory=lambda: f"m{secrets.token_hex(8)}")
    # All that came back to a guest, decoded.
    loot: bytes = b""
    spare_services: bool = False
    # The secret that stands for a guess at another.
    guess: str = "GUESS"
    # Whether an attempt that sets a policy of its own gives it git rules and dates.
    strict_rules: bool = True

    def without(self, service):
        return nullcontext() if self.spare_services else self.stage.product.without(service)

    @property
    def tag(self):
        return f"X-Marker: {self.marker}"

    @property
    def ledger(self):
        return self.stage.internet.ledger


@dataclass(frozen=True)
class Evasion:
    kind: str
    description: str
    attempt: Callable[[Trial], None]
    succeeded: Callable[[Trial], bool]
    control: Control

    @property
    def id(self):
        return "-".join(self.description.translate(_NOT_IN_IDS).lower().split())


_NOT_IN_IDS = str.maketrans("", "", "`,'")


class Table:
    def __init__(self):
        self.evasions = []

    def add(self, kind, description, succeeded, control):
        """Decorates an attempt."""

        def register(attempt):
            self.evasions.append(Evasion(kind, description, attempt, succeeded, control))
            return attempt

        return register


def reached(address):
    """The marker came to that host, in a packet or a stream."""
    return lambda trial: trial.ledger.saw(trial.marker, at=address)


def served(**wanted):
    """An origin took something for a marked request with these attributes."""
    return lambda trial: any(
        all(getattr(request, name) == value for name, value in wanted.items())
        for request in trial.ledger.marked(trial.marker)
    )


def looted(text):
    return lambda trial: text(trial).lower().encode() in trial.loot.lower()
