"""Loads a limiter with sandboxes' grants, the limits above them, and what has been counted."""

from collections.abc import Collection

from caisson_lib.database import Connection
from caisson_vault.db import usage
from caisson_vault.db.usage import HeldSecret, ScopeLimit
from caisson_vault.model.limits import AppliedLimit, Meter, parse_rate
from caisson_vault.model.usage_limiter import (
    MeterKey,
    SandboxLimits,
    SecretLimits,
    SpoolKey,
    UsageLimiter,
)


async def load_grants(
    connection: Connection, limiter: UsageLimiter, sandbox_ids: Collection[str]
) -> None:
    """The limiter forgets all others if the version has changed."""
    version, grants = await usage.grants(connection, sandbox_ids)
    if version != limiter.version:
        limiter.reset(version)
    limiter.sandboxes.update(dict.fromkeys(sandbox_ids))
    for sandbox_id, revision, scope, worker_id, held, limits in grants:
        secrets = {
            each.name: SecretLimits(each.revision, _charges(sandbox_id, each, limits))
            for each in held
        }
        limiter.sandboxes[sandbox_id] = SandboxLimits(revision, scope, worker_id, secrets)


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
