"""What the scheduler's parts work with."""

from dataclasses import dataclass, field

from caisson_lib.database import Database
from caisson_lib.settings.cluster import ClusterSettings
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_lib.tasks import Tasks
from caisson_scheduler.fleet_view import FleetView
from caisson_scheduler.grants import Grants
from caisson_scheduler.machines import Machines
from caisson_scheduler.presence import Presence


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
