"""`queue`."""

import click

from caisson._sync.client import Client
from caisson.cli import output
from caisson.records.queue import WaitingCall

_HEADERS = ["CALL", "SCOPE", "SANDBOX", "VMS", "MEMORY", "WAITS FOR", "AHEAD", "WAITED"]


def _row(call: WaitingCall) -> list[object]:
    memory = output.size_text(call.count * call.shape.memory_mib << 20)
    return [
        *(call.verb, call.scope or "/", call.sandbox_id, call.count, memory),
        *(call.waits_for, call.ahead, output.age_text(call.join_time)),
    ]


@click.command()
@output.json_option
def queue(as_json: bool) -> None:
    """List the calls that wait for room or for a quota, in the order of their turns."""
    calls = Client.default().queue.list()
    if as_json:
        output.print_json(calls)
    else:
        output.print_table(_HEADERS, map(_row, calls))
