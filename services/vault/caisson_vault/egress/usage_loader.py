"""Loads a limiter with sandboxes' grants, the limits above them, and their meters."""

from caisson_lib.database import Connection
from caisson_lib.model.scopes import lineage, within
from caisson_vault.db import grants, scopes
from caisson_vault.db.grants import SecretGrant
from caisson_vault.db.scopes import StoredLimit
from caisson_vault.model.limits import AppliedLimit, Meter, parse_rate
from caisson_vault.model.usage_limiter import MeterKey, SandboxLimits, SecretLimits, UsageLimiter


async def load_usage(connection: Connection, limiter: UsageLimiter, sandbox_ids: list[str]) -> None:
    held = await grants.secret_grants(connection, sandbox_ids)
    paths = {path for granted in held for path in lineage(granted.scope)}
    limits = await scopes.limits_of(connection, paths) if paths else []
    found = {each.sandbox_id: SandboxLimits(each.scope, each.worker_id, {}) for each in held}
    keys: set[MeterKey] = set()
    for granted in held:
        charges = _charges(granted, limits)
        keys.update(charges)
        found[granted.sandbox_id].secrets[granted.name] = SecretLimits(granted.revision, charges)
    if wanted := keys - limiter.meters.keys():
        stored = await grants.meters(connection, wanted)
        limiter.meters.update({key: stored.get(key) or Meter() for key in wanted})
    limiter.sandboxes.update({sandbox_id: found.get(sandbox_id) for sandbox_id in sandbox_ids})
    # A sandbox with no secret left still has a scope, in which its refusals are recorded.
    if bare := [sandbox_id for sandbox_id in sandbox_ids if sandbox_id not in found]:
        for sandbox_id, scope, worker_id in await grants.placements(connection, bare):
            limiter.sandboxes[sandbox_id] = SandboxLimits(scope, worker_id, {})


def _charges(granted: SecretGrant, limits: list[StoredLimit]) -> dict[MeterKey, AppliedLimit]:
    own = AppliedLimit(f"for the secret {granted.name}", parse_rate(granted.rate), granted.budget)
    charges = {(granted.secret_id, ""): own}
    for limit in limits:
        if within(granted.scope, limit.scope) and limit.secret in ("", granted.name):
            owner = (
                f"for {limit.secret or 'all secrets'} in "
                f"{'each sandbox of ' * limit.per_sandbox}scope {limit.scope or '/'}"
            )
            key = (limit.id, granted.sandbox_id if limit.per_sandbox else "")
            charges[key] = AppliedLimit(owner, parse_rate(limit.rate), limit.budget)
    return charges
