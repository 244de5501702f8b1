"""E2B's control plane."""

from caisson_api.frontends.e2b.control import (
    listing,
    metrics,
    network,
    pausing,
    sandboxes,
    snapshots,
    timers,
    volumes,
)

ROUTES = [
    route
    for module in (sandboxes, listing, timers, pausing, metrics, network, snapshots, volumes)
    for route in module.routes
]
