"""E2B's templates and their builds."""

from caisson_api.frontends.e2b.templates import builds, catalogue, uploads

ROUTES = [*catalogue.routes, *builds.routes, *uploads.routes]
