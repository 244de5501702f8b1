"""Counts creates for the controller of warm pools, so that a create writes nothing for them."""

import asyncio
from collections import Counter

from caisson_lib.model.scopes import tenant_of
from caisson_scheduler.model.pool_sizing import PoolKey


class PoolDemand:
    def __init__(self) -> None:
        # By pool and tenant, since the controller last took them.
        self.creates: Counter[tuple[PoolKey, str]] = Counter()
        self.changed = asyncio.Event()

    def add(self, key: PoolKey, scope: str, creates: int = 1) -> None:
        self.creates[key, tenant_of(scope)] += creates
        self.changed.set()
