"""`policy`."""

from typing import Any

import click

from caisson._inputs.policy_file import format_policy
from caisson._sync.client import Client
from caisson.cli import options, output, vault_options


@click.group()
def policy() -> None:
    """Explain and suggest network policies."""


@policy.command()
@click.argument("words", metavar="[ID] URL", nargs=-1)
@click.option("-X", "--method", metavar="METHOD", default="GET", help="The request's method (GET).")
@click.option("--push", metavar="REF", default="", help="Ask about a git push of this branch.")
@options.network
@click.option(
    "--secret",
    "secrets",
    metavar="NAME",
    multiple=True,
    callback=vault_options.split_commas,
    help="Say whether the request may carry this secret.",
)
@options.scope
@click.option("--exit-code", is_flag=True, help="Exit with 3 if the URL is denied.")
@output.json_option
def explain(words: tuple[str, ...], exit_code: bool, as_json: bool, **fields: Any) -> None:
    """Say which rule decides a URL, for a sandbox or for the rules given here."""
    if len(words) not in (1, 2):
        raise click.UsageError("Give a URL, after a sandbox's id if you mean its policy.")
    sandbox_id = words[0] if len(words) == 2 else None
    answer = Client.default().policies.explain(words[-1], sandbox_id=sandbox_id, **fields)
    if as_json:
        output.print_json(answer)
    else:
        rows = [
            ("decision", "allowed" if answer.allowed else "denied"),
            ("rule", answer.rule or "none"),
            ("reason", answer.reason),
        ]
        if answer.allowed:
            rows.append(("traffic", "inspected" if answer.inspected else "passed on unread"))
        for each in answer.secrets:
            rows.append((each.name, f"{'sent' if each.usable else 'withheld'}. {each.reason}"))
        output.print_table([], rows)
    click.get_current_context().exit(3 if exit_code and not answer.allowed else 0)


@policy.command()
@click.argument("sandbox_id", metavar="ID")
@click.option("--hosts-only", is_flag=True, help="Name hosts alone, with no methods or paths.")
@output.json_option
def suggest(sandbox_id: str, hosts_only: bool, as_json: bool) -> None:
    """Print the smallest policy file that lets through all that a sandbox tried."""
    suggestion = Client.default().policies.suggest(sandbox_id, hosts_only=hosts_only)
    if as_json:
        output.print_json(suggestion)
        return
    comments = [f"From the audit records of sandbox {sandbox_id}.", *suggestion.notes]
    if suggestion.secrets:
        comments.append(f"Run it with --secret {','.join(suggestion.secrets)}")
    for line in format_policy(suggestion.policy, comments).splitlines():
        output.print_line(line)
