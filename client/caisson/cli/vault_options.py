"""Options that the commands on secrets, scopes, keys and the audit log share."""

import click

from caisson._vault_arguments import MAX_BUDGET


def split_commas(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> list[str]:
    return [part.strip() for item in items for part in item.split(",")]


def _scope(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    return None if text is None else named_scope(text)


def named_scope(text: str) -> str:
    """An unset shell variable must not stand for the root."""
    if not text.strip():
        raise click.BadParameter("it is empty; write / for the root scope", param_hint="SCOPE")
    return text


scope = click.option(
    "--scope", metavar="SCOPE", callback=_scope, help="A scope below the key's own."
)
rate = click.option("--rate", metavar="N/PERIOD", help="The most requests, such as 10/min.")
budget = click.option(
    "--budget", metavar="N", type=click.IntRange(0, MAX_BUDGET), help="The most requests in all."
)
reset_uses = click.option("--reset-uses", is_flag=True, help="Count uses from zero again.")


def uses_text(uses: int, budget: int | None) -> str:
    return str(uses) if budget is None else f"{uses}/{budget}"
