"""All of the scheduler's SQL. Each function takes a connection, and so joins its transaction."""

from pathlib import Path

SCHEMA = "scheduler"
MIGRATIONS = Path(__file__).with_name("migrations")
# The name $1, in one of the scopes $3 or below the first of them. A key that serves several tenants
# may pass on a name that one of them chose, which must not find another's.
NAMED = "(name = $1 AND name <> '' AND (scope = ANY($3) OR in_scope(scope, ($3::text[])[1])))"


class RacedError(Exception):
    """A record changed between being read and being written. Read it again and decide again."""
