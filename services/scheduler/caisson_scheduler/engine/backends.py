"""The connections and settings that operations and controllers work with."""

from dataclasses import dataclass, field

from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.settings.cluster import ClusterSettings
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.clients.vault import VaultClient
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db.session import ReplicaSession
from caisson_scheduler.placement.worker_cache import WorkerCache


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
