"""What E2B's daemon serves inside a sandbox: commands, terminals, files and watches."""

from caisson_api.frontends.e2b.envd import filesystem, health, processes, transfers, watches

ROUTES = [
    *health.routes,
    *transfers.routes,
    *processes.service.routes,
    *filesystem.service.routes,
    *watches.service.routes,
]
