"""Does one thing to each of the names on a command line."""

from collections.abc import Callable, Iterable

import click

from caisson.cli import output
from caisson.errors import CaissonError, UnauthenticatedError, UnavailableError


def for_each(names: Iterable[str], action: Callable[[str], object]) -> None:
    """Goes on past a name that fails, and then exits with 1."""
    failed = False
    for name in names:
        try:
            action(name)
        except (UnauthenticatedError, UnavailableError):
            raise
        except CaissonError as error:
            output.report(error)
            failed = True
    click.get_current_context().exit(int(failed))
