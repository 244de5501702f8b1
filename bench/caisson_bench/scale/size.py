"""How large a run is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    workers: int = 100
    live: int = 10_000
    ended: int = 1_000_000
    rounds: int = 3
    # In each round, of each kind: the creates that are timed one by one, and those of a burst.
    samples: int = 100
    burst: int = 500
    # How long the processes are watched at rest.
    watch_seconds: float = 4
    # For throughput: the clients, and the creates of each burst.
    crowd: int = 64
    crowd_burst: int = 1000
