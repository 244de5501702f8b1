"""All of the scheduler's SQL. Each function takes a connection, and so joins its transaction."""

from pathlib import Path

SCHEMA = "scheduler"
MIGRATIONS = Path(__file__).with_name("migrations")


class RacedError(Exception):
    """A record changed between being read and being written. Read it again and decide again."""
