"""What the calls on recordings, and on the store as a whole, return."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class Recording:
    id: str
    name: str
    scope: str
    responses: int
    size_bytes: int
    """What it counts as against the storage quota."""
    create_time: datetime


@dataclass(frozen=True, kw_only=True)
class Dependent:
    kind: str
    """`sandbox`, `snapshot`, `volume`, `template` or `recording`."""
    id: str
    name: str
    scope: str


@dataclass(frozen=True, kw_only=True)
class Damage:
    object_id: str
    problem: str
    affects: list[Dependent]
    """Empty for what can be made again, such as an entry of the build cache."""


@dataclass(frozen=True, kw_only=True)
class StoreProgress:
    objects: int
    """Those that are done, of `total_objects`."""
    total_objects: int
    bytes: int
    """Read by `verify`, or written by `upgrade`."""


@dataclass(frozen=True, kw_only=True)
class StoreOutcome:
    progress: StoreProgress
    damage: list[Damage]
