"""E2B's templates and their builds."""
