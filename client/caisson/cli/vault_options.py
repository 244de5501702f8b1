"""Options that the commands on secrets, scopes and policies share."""

import click

from caisson._vault_arguments import MAX_BUDGET


def split_commas(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> list[str]:
    return [part.strip() for item in items for part in item.split(",")]


rate = click.option("--rate", metavar="N/PERIOD", help="The most requests, such as 10/min.")
budget = click.option(
    "--budget", metavar="N", type=click.IntRange(0, MAX_BUDGET), help="The most requests in all."
)
reset_uses = click.option("--reset-uses", is_flag=True, help="Count uses from zero again.")


def uses_text(uses: int, budget: int | None) -> str:
    return str(uses) if budget is None else f"{uses}/{budget}"
