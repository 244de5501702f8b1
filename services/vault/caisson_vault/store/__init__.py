"""All of the vault's SQL, a module to a table."""


def within_sql(column: str, parameter: str) -> str:
    """`caisson_lib.scopes.within` as a condition. LIKE would take a scope's '_' for a wildcard."""
    return f"({parameter}::text = '' OR starts_with({column} || '/', {parameter} || '/'))"
