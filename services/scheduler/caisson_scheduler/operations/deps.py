"""What the scheduler's parts work with."""

from dataclasses import dataclass, field

from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.settings.cluster import ClusterSettings
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.clients.vault import Grants
from caisson_scheduler.clients.vmm import Machines
from caisson_scheduler.db.session import Presence
from caisson_scheduler.operations.worker_cache import FleetView


@dataclass(frozen=True)
class Backends:
    settings: SchedulerSettings
    database: Database
    presence: Presence
    machines: Machines
    grants: Grants
    tasks: Tasks
    cluster: ClusterSettings
    fleet: FleetView = field(default_factory=FleetView)
