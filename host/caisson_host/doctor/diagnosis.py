"""`caisson doctor`: the settings, the host and, if it runs, the installation."""

import os
import time
from collections.abc import Iterator

from caisson_host.doctor.cluster import cluster_findings
from caisson_host.doctor.database import database_finding
from caisson_host.doctor.lost_sandboxes import lost_findings
from caisson_host.doctor.requirements import requirements
from caisson_host.doctor.tls import tls_findings
from caisson_host.installation import health, postgres, processes
from caisson_host.installation.client_file import ClientFile
from caisson_host.installation.control import ready_mark
from caisson_host.installation.launch import Launch
from caisson_host.installation.log_files import log_path
from caisson_host.model.findings import Finding, check
from caisson_host.services.root_key import root_key_finding
from caisson_host.services.store import store_findings
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings, SettingsError, load_settings

_REPORT_SECONDS = 10.0


def diagnose() -> Iterator[Finding]:
    home = Home.from_environment()
    try:
        settings = load_settings()
        yield Finding("settings", "ok", "valid")
    except SettingsError as error:
        settings = Settings(home=home)
        yield Finding("settings", "failed", "cannot be used", str(error))
    launch = Launch.current(home) if os.geteuid() == 0 else None
    if settings.cluster.enabled and not launch:
        yield from cluster_findings(settings)
        return
    settings = launch.settings if launch else settings
    yield from requirements(settings)
    if url := settings.database_url.get_secret_value():
        yield database_finding(url)
    if os.geteuid() == 0:
        yield from store_findings(settings)
        yield root_key_finding(settings)
        serving = launch and health.is_serving(home, "api")
        yield from tls_findings(settings.api, ClientFile.read(home) if serving else None)
    if launch:
        yield from _installation(settings)
    elif os.geteuid() == 0:
        yield Finding("services", "ok", "stopped; `caisson up` starts them")


def _installation(settings: Settings) -> Iterator[Finding]:
    home = settings.home
    supervised = processes.find(home, processes.SUPERVISOR)
    problem = "is amid a start or stop, which may have been cut short"
    yield check(
        "supervisor",
        supervised and ready_mark(home).exists(),
        "running",
        problem if supervised else "is not running",
        "Run `caisson up`.",
    )
    states = {name: health.is_serving(home, name) for name in processes.SERVICES}
    if not settings.database_url.get_secret_value():
        states[processes.POSTGRES] = bool(
            processes.find(home, processes.POSTGRES) and postgres.accepts_connections(home)
        )
    for name, serving in states.items():
        label = "database" if name == processes.POSTGRES else name
        yield check(label, serving, "serving", "does not answer", f"See {log_path(home, name)}.")
    worker = health.reported_worker(home, settings.worker_id)
    # Its report may still tell of a service that has since come back.
    deadline = time.monotonic() + _REPORT_SECONDS
    while worker and worker.problem and time.monotonic() < deadline:
        time.sleep(0.5)
        worker = health.reported_worker(home, settings.worker_id)
    fix = f"See {log_path(home, 'vmm')}."
    if worker and worker.problem:
        yield Finding("worker", "failed", "cannot start VMs", f"{worker.problem} {fix}")
    else:
        yield check("worker", worker, "online", "has not reported", fix)
    if states["scheduler"] and states["vmm"]:
        yield from lost_findings(home)
