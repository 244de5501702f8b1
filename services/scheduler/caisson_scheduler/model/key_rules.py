"""Whose key a thing is written under."""

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.key_ids import SHARED_TENANT
from caisson_lib.model.scopes import parse_scope, tenant_of


def builds_tenant(scope: str) -> str:
    """The root scope can share a template with every tenant at any time, with no new build."""
    return tenant_of(scope) or SHARED_TENANT


def key_tenant(text: str) -> str:
    """A scope that has a key of its own: a top-level one, or the root."""
    scope = parse_scope(text)
    if (tenant := tenant_of(scope)) != scope:
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"{scope} is not a tenant. It shares the key of {tenant} with all else below {tenant}.",
        )
    return tenant


def tenant_to_erase(text: str, confirm: str) -> str:
    if not (tenant := key_tenant(text)):
        raise CaissonError(
            Reason.INVALID_ARGUMENT, "The root scope cannot be erased. Name a top-level scope."
        )
    if confirm != tenant:
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"Erasing cannot be undone. To go on, confirm it with the tenant's name, {tenant}.",
        )
    return tenant
