"""Options that the commands on secrets, scopes, policies, usage and the audit log share."""

from datetime import UTC, datetime, timedelta

import click

from caisson._inputs.arguments import MAX_BUDGET
from caisson._model import units
from caisson.errors import InvalidArgumentError


def split_commas(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> list[str]:
    return [part.strip() for item in items for part in item.split(",")]


def _moment(_: click.Context, __: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text.strip())
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    except ValueError:
        try:
            return datetime.now(UTC) - timedelta(seconds=units.seconds(text))
        except InvalidArgumentError:
            raise click.BadParameter("write a time such as 2026-01-31, or an age: 7d") from None


since = click.option(
    "--since", metavar="TIME", callback=_moment, help="A time in UTC, or an age: 7d."
)
until = click.option(
    "--until", metavar="TIME", callback=_moment, help="Likewise. The default is now."
)
rate = click.option("--rate", metavar="N/PERIOD", help="The most requests, such as 10/min.")
budget = click.option(
    "--budget", metavar="N", type=click.IntRange(0, MAX_BUDGET), help="The most requests in all."
)
reset_uses = click.option("--reset-uses", is_flag=True, help="Count uses from zero again.")


def uses_text(uses: int, budget: int | None) -> str:
    return str(uses) if budget is None else f"{uses}/{budget}"
