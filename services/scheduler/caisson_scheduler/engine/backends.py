"""The connections and settings that operations and controllers work with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec, TypeVar

from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Connection, Database
from caisson_lib.settings.cluster import ClusterSettings
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.clients.vault import VaultClient
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db.replicas import ReplicaSession
from caisson_scheduler.placement.worker_cache import WorkerCache

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Backends:
    settings: SchedulerSettings
    database: Database
    session: ReplicaSession
    vmm: VmmClient
    vault: VaultClient
    tasks: Tasks
    cluster: ClusterSettings
    worker_cache: WorkerCache = field(default_factory=WorkerCache)

    async def query(
        self, sql: Callable[Concatenate[Connection, P], Awaitable[T]], *args: P.args, **kw: P.kwargs
    ) -> T:
        """Calls a function of `db` on a connection of its own, outside any transaction."""
        async with self.database.connection() as connection:
            return await sql(connection, *args, **kw)
