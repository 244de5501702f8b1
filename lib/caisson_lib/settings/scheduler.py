"""The `[scheduler]` table."""

from pydantic import Field

from caisson_lib.settings.section import Section

LEAST_MEMORY_MIB = 128
LEAST_DISK_MIB = 64


class SchedulerSettings(Section):
    default_cpus: int = Field(default=1, ge=1)
    default_memory_mib: int = Field(default=512, ge=LEAST_MEMORY_MIB)
    default_disk_mib: int = Field(default=4096, ge=LEAST_DISK_MIB)
    # Zero turns the timer off for sandboxes that do not set their own.
    default_idle_suspend_seconds: int = Field(default=6 * 3600, ge=0, lt=2**32)
    # Likewise for checkpoints. A sandbox that is younger than this has none.
    default_checkpoint_seconds: int = Field(default=600, ge=0, lt=2**32)
    # How many checkpoints each worker takes at once.
    parallel_checkpoints: int = Field(default=2, ge=1, le=256)
    # How often a sandbox comes back by itself while its losses are less than an hour apart.
    max_recoveries: int = Field(default=3, ge=0, lt=2**31)
    # Warm VMs on each worker, for each template and shape lately used. Zero turns pools off.
    pool_size: int = Field(default=2, ge=0, le=1024)
    # A pool grows towards this while its template is in demand.
    pool_max_size: int = Field(default=8, ge=0, le=1024)
    # In the whole fleet. Tenants share them evenly, and each has those that it uses most.
    max_pools: int = Field(default=8, ge=1, le=256)
    # A pool that no create has asked for in this long is emptied.
    pool_idle_seconds: float = Field(default=24 * 3600, gt=0)
    # How many VMs one fork, or the work that no caller waits for, starts or stores at once.
    parallel_machines: int = Field(default=8, ge=1, le=256)
    # How long a call waits for room or for a quota if it does not say, and the most that it may.
    default_wait_seconds: int = Field(default=60, ge=0, le=1200)
    max_wait_seconds: int = Field(default=6 * 3600, ge=0, lt=2**32)
    # How many calls of one tenant's may wait at once.
    max_waiting: int = Field(default=2000, ge=0)
    # How often records are compared with workers, and so how late a timer can be.
    reconcile_seconds: float = Field(default=2, gt=0)
    # A worker that is silent for this long gets no new sandboxes. It keeps those that it has.
    worker_timeout_seconds: float = Field(default=30, gt=0)
    # In a cluster, a worker silent for this long loses its lease, and its sandboxes are lost.
    worker_lost_seconds: float = Field(default=120, gt=0)
    # How long a call waits for a service that is restarting before it answers UNAVAILABLE.
    patience_seconds: float = Field(default=20, ge=0)
    # What a build's steps get, where the worker and the scope's quota have room.
    build_cpus: int = Field(default=2, ge=1)
    build_memory_mib: int = Field(default=4096, ge=LEAST_MEMORY_MIB)
    build_timeout_seconds: int = Field(default=3600, ge=1, le=7 * 24 * 3600)
    # How long events, and the records of deleted sandboxes, are kept.
    history_days: float = Field(default=30, gt=0, le=36500)
