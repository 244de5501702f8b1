"""Whose key a thing is written under."""

from caisson_lib.model.key_ids import SHARED_TENANT
from caisson_lib.model.scopes import tenant_of


def builds_tenant(scope: str) -> str:
    """The root scope can share a template with every tenant at any time, with no new build."""
    return tenant_of(scope) or SHARED_TENANT
