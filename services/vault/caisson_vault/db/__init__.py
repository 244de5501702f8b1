"""All of the vault's SQL, a module to a table."""

from pathlib import Path

SCHEMA = "vault"
MIGRATIONS = Path(__file__).with_name("migrations")


def within_sql(column: str, parameter: str) -> str:
    """`scopes.within` as a condition. LIKE would take a scope's '_' for a wildcard."""
    return f"({parameter}::text = '' OR starts_with({column} || '/', {parameter} || '/'))"


def subtree_sql(column: str, parameter: str) -> str:
    """As `within_sql`, in a form that an index serves. For the root, it is the root alone."""
    below = f"{column} > {parameter} || '/' AND {column} < {parameter} || '0'"
    return f"({column} = {parameter} OR {below})"
