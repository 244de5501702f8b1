"""Loads a limiter with sandboxes' grants, the limits above them, and what has been counted."""

from collections.abc import Collection

from caisson_lib.database import Connection
from caisson_vault.db import usage
from caisson_vault.db.usage import HeldSecret, LimitedGrant, LoadedGrants, ScopeLimit
from caisson_vault.model.limits import AppliedLimit, Meter, parse_rate
from caisson_vault.model.usage_limiter import (
    MeterKey,
    SandboxLimits,
    SecretLimits,
    SpoolKey,
    UsageLimiter,
)


def add_grants(limiter: UsageLimiter, loaded: LoadedGrants) -> None:
    """The limiter forgets all others if they are of another version."""
    if loaded.version != limiter.version:
        limiter.reset(loaded.version)
    for sandbox_id, grant in loaded.by_sandbox.items():
        limiter.sandboxes[sandbox_id] = _limits(sandbox_id, grant) if grant else None


async def load_counts(
    connection: Connection,
    limiter: UsageLimiter,
    sandbox_ids: Collection[str],
    spools: Collection[SpoolKey],
) -> None:
    if keys := limiter.meter_keys(sandbox_ids):
        stored = await usage.meters(connection, keys)
        limiter.meters.update({key: stored.get(key) or Meter() for key in keys})
    if spools:
        limiter.delivered |= await usage.delivered(connection, spools)


def _limits(sandbox_id: str, grant: LimitedGrant) -> SandboxLimits:
    secrets = {
        each.name: SecretLimits(each.revision, _charges(sandbox_id, each, grant.limits))
        for each in grant.secrets
    }
    return SandboxLimits(grant.revision, grant.scope, grant.worker_id, secrets)


def _charges(
    sandbox_id: str, secret: HeldSecret, limits: list[ScopeLimit]
) -> dict[MeterKey, AppliedLimit]:
    own = AppliedLimit(f"for the secret {secret.name}", parse_rate(secret.rate), secret.budget)
    charges = {(secret.id, ""): own}
    for limit in limits:
        if limit.secret in ("", secret.name):
            owner = (
                f"for {limit.secret or 'all secrets'} in "
                f"{'each sandbox of ' * limit.per_sandbox}scope {limit.scope or '/'}"
            )
            key = (limit.id, sandbox_id if limit.per_sandbox else "")
            charges[key] = AppliedLimit(owner, parse_rate(limit.rate), limit.budget)
    return charges
