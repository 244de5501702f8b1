"""What E2B's code interpreter serves on port 49999."""

from caisson_api.frontends.e2b.interpreter import cells

ROUTES = [*cells.routes]
