"""`scope`."""

import click

from caisson import _arguments
from caisson._sync.client import Client
from caisson.cli import options, output, vault_options
from caisson.cli.lifecycle import for_each
from caisson.policy_file import format_policy
from caisson.vault_records import Limit, Scope


@click.group()
def scope() -> None:
    """Manage scopes, such as acme/research. What is set on one binds all that is below it."""


@scope.command("set")
@click.argument("path", metavar="SCOPE")
@options.network
@click.option("--no-network", is_flag=True, help="Set a ceiling that allows nothing.")
@click.option("--clear-ceiling", is_flag=True, help="Remove the ceiling.")
@vault_options.rate
@vault_options.budget
@click.option("--secret", metavar="NAME", default="", help="Count only this secret.")
@click.option("--per-sandbox", is_flag=True, help="Count each sandbox on its own.")
@click.option("--clear-limits", is_flag=True, help="Remove the other limits.")
@vault_options.reset_uses
def set_(
    path: str,
    allow: list[str],
    deny: list[str],
    policy: str | None,
    no_network: bool,
    rate: str | None,
    budget: int | None,
    secret: str,
    per_sandbox: bool,
    **flags: bool,
) -> None:
    """Set a scope's ceiling, or a limit on requests that carry secrets.

    --allow, --deny and --policy together replace the ceiling: the most that its sandboxes may
    reach. What is not named stays as it is.
    """
    limited = bool(rate) or budget is not None
    if (secret or per_sandbox) and not limited:
        raise click.UsageError("--secret and --per-sandbox need --rate or --budget.")
    if no_network and (allow or deny or policy):
        raise click.UsageError("--no-network cannot go with --allow, --deny or --policy.")
    if deny and not (allow or policy):
        raise click.UsageError("A ceiling allows only what it names. Add --allow '*' or others.")
    has_ceiling = no_network or allow or policy is not None
    limit = Limit(secret=secret, per_sandbox=per_sandbox, rate=rate or "", budget=budget)
    changed = Client.default().scopes.set(
        vault_options.named_scope(path),
        ceiling=_arguments.policy(policy, allow, deny) if has_ceiling else None,
        limits=[limit] if limited else [],
        clear_ceiling=flags["clear_ceiling"],
        clear_limits=flags["clear_limits"],
        reset_uses=flags["reset_uses"],
    )
    output.print_line(changed.path or "/")


def _limit_cells(limit: Limit) -> list[str]:
    counted = (limit.secret or "all secrets") + ", per sandbox" * limit.per_sandbox
    if limit.per_sandbox:
        return [counted, limit.rate, "" if limit.budget is None else f"{limit.budget} each"]
    return [counted, limit.rate, vault_options.uses_text(limit.uses, limit.budget)]


def _ceiling_text(found: Scope) -> str:
    if found.ceiling is None:
        return ""
    hosts = [rule.host for rule in found.ceiling.allow]
    more = len(hosts[3:]) + len(found.ceiling.deny)
    return (",".join(hosts[:3]) or "no network") + f" (+{more})" * bool(more)


@scope.command()
@vault_options.scope
@output.json_option
def ls(scope: str | None, as_json: bool) -> None:
    """List the scopes that have been set, with their use."""
    scopes = Client.default().scopes.list(scope=scope)
    if as_json:
        output.print_json(scopes)
        return
    rows = [
        [each.path or "/", _ceiling_text(each), *cells]
        for each in scopes
        for cells in list(map(_limit_cells, each.limits)) or [["", "", ""]]
    ]
    output.print_table(["SCOPE", "CEILING", "LIMIT ON", "RATE", "USES"], rows)


@scope.command()
@click.argument("path", metavar="[SCOPE]", required=False)
@output.json_option
def inspect(path: str | None, as_json: bool) -> None:
    """Describe a scope, by default the key's own."""
    found = Client.default().scopes.get(path)
    if as_json:
        output.print_json(found)
        return
    output.print_line(f"Scope {found.path or '/'}")
    if found.limits:
        output.print_table(["LIMIT ON", "RATE", "USES"], map(_limit_cells, found.limits))
    else:
        output.print_line("No limits of its own.")
    if found.ceiling is None:
        output.print_line("No ceiling of its own.")
    else:
        for line in format_policy(found.ceiling, ["Its ceiling"]).splitlines():
            output.print_line(line)


@scope.command()
@click.argument("paths", metavar="SCOPE...", nargs=-1, required=True)
def rm(paths: tuple[str, ...]) -> None:
    """Remove scopes' ceilings and limits. Their keys, secrets and sandboxes stay."""
    for_each(list(map(vault_options.named_scope, paths)), Client.default().scopes.delete)
