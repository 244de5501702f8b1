"""The roles of the private PostgreSQL."""

SUPERUSER = "caisson"


def role_of(service: str) -> str:
    return f"caisson_{service}"
