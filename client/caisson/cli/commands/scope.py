"""`scope`."""

import sys
from dataclasses import astuple

import click

from caisson._inputs import arguments
from caisson._inputs.policy_file import format_policy
from caisson._sync.client import Client
from caisson.cli import options, output, vault_options
from caisson.cli.batch import for_each
from caisson.cli.commands.usage import holdings_text
from caisson.errors import NotFoundError
from caisson.records.vault import Limit, Scope


@click.group()
def scope() -> None:
    """Manage scopes, such as acme/research. What is set on one binds all that is below it."""


@scope.command()
@click.argument("paths", metavar="SCOPE...", nargs=-1, required=True)
def create(paths: tuple[str, ...]) -> None:
    """Make scopes, each after its parent. Until `scope set`, only those above bound them."""
    for_each(list(map(options.named_scope, paths)), Client.default().scopes.create)


def _size(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    return 0 if text == "0" else int(options.SIZE.convert(text, option, context))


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
@click.option("--max-sandboxes", type=click.IntRange(0), metavar="N", help="The most sandboxes.")
@click.option("--max-cpus", type=click.IntRange(0), metavar="N", help="The most CPUs in use.")
@click.option("--max-memory", metavar="SIZE", callback=_size, help="The most memory in use.")
@click.option("--max-storage", metavar="SIZE", callback=_size, help="The most storage, such as 1T.")
@click.option("--default-lifetime", type=options.DURATION, help="For sandboxes that name none.")
@click.option("--max-lifetime", type=options.DURATION, help="The longest that a sandbox lasts.")
@click.option("--clear-quota", is_flag=True, help="Remove the other --max limits and lifetimes.")
@click.option("--api-rate", metavar="N/PERIOD", help="The most API calls, such as 100/s, or off.")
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
    max_sandboxes: int | None,
    max_cpus: int | None,
    max_memory: int | None,
    max_storage: int | None,
    default_lifetime: float | None,
    max_lifetime: float | None,
    api_rate: str | None,
    **flags: bool,
) -> None:
    """Set a scope's ceiling, quota or API rate, or a limit on requests that carry secrets.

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
    if api_rate is not None and not api_rate.strip():
        raise click.UsageError("--api-rate is empty. Write a rate such as 100/s, or off.")
    if 0 in (default_lifetime, max_lifetime):
        raise click.UsageError("A scope's lifetime must be above zero. --clear-quota removes it.")
    has_ceiling = no_network or allow or policy is not None
    limit = Limit(secret=secret, per_sandbox=per_sandbox, rate=rate or "", budget=budget)
    changed = Client.default().scopes.set(
        options.named_scope(path),
        ceiling=arguments.policy(policy, allow, deny) if has_ceiling else None,
        limits=[limit] if limited else [],
        api_rate="" if api_rate == "off" else api_rate,
        clear_ceiling=flags["clear_ceiling"],
        clear_limits=flags["clear_limits"],
        reset_uses=flags["reset_uses"],
    )
    quota = {max_sandboxes, max_cpus, max_memory, max_storage, default_lifetime, max_lifetime}
    if flags["clear_quota"] or quota != {None}:
        Client.default().quotas.set(
            changed.path,
            sandboxes=max_sandboxes,
            cpus=max_cpus,
            memory=max_memory,
            storage=max_storage,
            default_lifetime=default_lifetime,
            max_lifetime=max_lifetime,
            clear=flags["clear_quota"],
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
@options.scope
@output.json_option
def ls(scope: str | None, as_json: bool) -> None:
    """List the scopes that have been created or set, with their use."""
    scopes = Client.default().scopes.list(scope=scope)
    if as_json:
        output.print_json(scopes)
        return
    rows = [
        [each.path or "/", _ceiling_text(each), *cells, each.api_rate]
        for each in scopes
        for cells in list(map(_limit_cells, each.limits)) or [["", "", ""]]
    ]
    output.print_table(["SCOPE", "CEILING", "LIMIT ON", "RATE", "USES", "API RATE"], rows)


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
    usage = Client.default().quotas.usage(found.path)
    sandboxes, cpus, memory, storage = holdings_text(usage)
    output.print_line(f"Sandboxes {sandboxes}, CPUs {cpus}, memory {memory}, storage {storage}")
    if seconds := usage.effective_quota.default_lifetime_seconds:
        output.print_line(f"Default lifetime {output.duration_text(seconds)}")
    if seconds := usage.effective_quota.max_lifetime_seconds:
        output.print_line(f"Longest lifetime {output.duration_text(seconds)}")
    if found.api_rate:
        output.print_line(f"API rate {found.api_rate}")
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
    """Remove scopes' ceilings, quotas and limits. Their keys, secrets and sandboxes stay."""
    for_each(list(map(options.named_scope, paths)), _remove)


def _remove(path: str) -> None:
    client = Client.default()
    has_quota = set(astuple(client.quotas.usage(path).quota)) != {None}
    if has_quota:
        client.quotas.set(path, clear=True)
    try:
        client.scopes.delete(path)
    except NotFoundError:
        if not has_quota:
            raise


@scope.command("rotate-data-key")
@click.argument("tenant", required=False)
@click.option("--shared", is_flag=True, help="The key of built-in images and the root's templates.")
def rotate_data_key(tenant: str | None, shared: bool) -> None:
    """Encrypt a tenant's new state under a new key, and print that key's version."""
    if shared == (tenant is not None):
        raise click.UsageError("Name a tenant, or / for the root scope, or else give --shared.")
    path = None if tenant is None else options.named_scope(tenant)
    output.print_line(str(Client.default().scopes.rotate_data_key(path, shared=shared)))
    output.note("Back up the database again. Earlier backups lack the new key.")


@scope.command()
@click.argument("tenant")
@click.option("--confirm", metavar="TENANT", help="The tenant's name again, in place of a prompt.")
def erase(tenant: str, confirm: str | None) -> None:
    """Delete all that a tenant has, and destroy its data key. This cannot be undone."""
    client, path = Client.default(), options.named_scope(tenant)
    if confirm is None:
        if not sys.stdin.isatty():
            raise click.UsageError("Erasing cannot be undone. Repeat the name with --confirm.")
        usage = client.quotas.usage(path)
        output.note(
            f"This deletes every sandbox, snapshot, volume, template, recording and secret of "
            f"{usage.scope} (sandboxes: {usage.held.sandboxes}, storage: {usage.held.storage_mib} "
            "MiB), revokes its API keys and destroys its data key. It cannot be undone."
        )
        confirm = click.prompt("Type the tenant's name to go on", err=True)
    client.scopes.erase(path, confirm=confirm)
    output.note("Erased. Backups of the database from before now still hold its key.")
