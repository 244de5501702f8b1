"""Loads a ledger with sandboxes' grants, the limits above them, and their meters."""

from caisson_lib.database import Connection
from caisson_lib.model.scopes import lineage, within
from caisson_vault.db import grants, meters, scopes
from caisson_vault.model.limits import Bound, Meter, parse_rate
from caisson_vault.model.usage_limiter import Account, Charge, Ledger, MeterKey, Usable


async def load_accounts(connection: Connection, ledger: Ledger, sandbox_ids: list[str]) -> None:
    held = await grants.holdings(connection, sandbox_ids)
    paths = {path for holding in held for path in lineage(holding.scope)}
    limits = await scopes.limits_of(connection, paths) if paths else []
    secrets: dict[str, dict[str, Usable]] = {}
    keys: set[MeterKey] = set()
    for holding in held:
        charges = _charges(holding, limits)
        keys.update(charge.key for charge in charges)
        usable = Usable(holding.revision, charges)
        secrets.setdefault(holding.sandbox_id, {})[holding.name] = usable
    if wanted := keys - ledger.meters.keys():
        stored = await meters.read(connection, wanted)
        ledger.meters.update({key: stored.get(key) or Meter() for key in wanted})
    ledger.accounts.update(dict.fromkeys(sandbox_ids))
    for holding in held:
        account = Account(holding.scope, holding.worker_id, secrets[holding.sandbox_id])
        ledger.accounts[holding.sandbox_id] = account
    # A sandbox with no secret left still has a scope, in which its refusals are recorded.
    if bare := [sandbox_id for sandbox_id in sandbox_ids if sandbox_id not in secrets]:
        for sandbox_id, scope, worker_id in await grants.holders(connection, bare):
            ledger.accounts[sandbox_id] = Account(scope, worker_id, {})


def _charges(holding: grants.Holding, limits: list[scopes.StoredLimit]) -> list[Charge]:
    own = Bound(f"for the secret {holding.name}", parse_rate(holding.rate), holding.budget)
    charges = [Charge((holding.secret_id, ""), own)]
    for limit in limits:
        if within(holding.scope, limit.scope) and limit.secret in ("", holding.name):
            owner = (
                f"for {limit.secret or 'all secrets'} in "
                f"{'each sandbox of ' * limit.per_sandbox}scope {limit.scope or '/'}"
            )
            key = (limit.id, holding.sandbox_id if limit.per_sandbox else "")
            charges.append(Charge(key, Bound(owner, parse_rate(limit.rate), limit.budget)))
    return charges
