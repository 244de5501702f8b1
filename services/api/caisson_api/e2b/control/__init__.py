"""E2B's control plane."""

from caisson_api.e2b.control import sandboxes

ROUTES = [*sandboxes.routes]
