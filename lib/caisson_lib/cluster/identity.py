"""Who holds a certificate of the cluster's authority."""

import re
from dataclasses import dataclass
from enum import StrEnum, auto

DOMAIN = "caisson.internal"
NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,62}")


class Kind(StrEnum):
    API = auto()
    SCHEDULER = auto()
    VAULT = auto()
    WORKER = auto()
    # The bearer of a join token.
    JOIN = auto()


CONTROL = (Kind.API, Kind.SCHEDULER, Kind.VAULT)


@dataclass(frozen=True)
class Identity:
    kind: Kind
    # A worker's or a join token's. The replicas of a control service are not told apart.
    name: str = ""
    # Rises whenever a worker's name passes to another host.
    generation: int = 0

    @property
    def host_name(self) -> str:
        return ".".join(filter(None, (self.name, self.kind, DOMAIN)))

    @classmethod
    def parse(cls, host_name: str, generation: int = 0) -> "Identity":
        """Raises ValueError."""
        name, _, kind = host_name.removesuffix(f".{DOMAIN}").rpartition(".")
        identity = cls(Kind(kind), name, generation)
        well_named = not name if identity.kind in CONTROL else NAME.fullmatch(name)
        if not well_named or identity.host_name != host_name:
            raise ValueError(f"{host_name!r} names no member of a cluster")
        return identity
