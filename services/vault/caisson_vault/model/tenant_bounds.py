"""How many keys, secrets and scopes a tenant may have. Scopes below it share its bounds."""

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import tenant_of


def require_room(scope: str, count: int, bound: int, things: str, remedy: str) -> None:
    """`count` includes what is being added, and `remedy` ends with the setting's name."""
    if bound and count > bound:
        raise CaissonError(
            Reason.LIMIT_EXCEEDED,
            f"Scope {tenant_of(scope) or '/'} can have {bound} {things}. {remedy}.",
        )
