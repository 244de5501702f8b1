"""`audit`."""

from collections.abc import Iterable
from typing import Any

import click

from caisson._sync.client import Client
from caisson._sync.sandbox import Sandbox
from caisson.cli import options, output, vault_options
from caisson.records.vault import AuditRecord

_USUAL_PORTS = {"https": 443, "http": 80}


@click.command()
@click.argument("sandbox_id", metavar="[ID]", required=False)
@click.option("-f", "--follow", is_flag=True, help="Wait for new records.")
@click.option("--last", metavar="N", type=click.IntRange(min=0), help="Only the newest N records.")
@click.option("--after", metavar="SEQUENCE", default=0, help="Start after this record.")
@options.scope
@click.option("--search", "text", metavar="TEXT", help="Only records that hold this text.")
@click.option("--host", metavar="HOST", help="Only this host, or those of *.example.com.")
@click.option(
    "--outcome",
    "outcomes",
    metavar="OUTCOME",
    multiple=True,
    callback=vault_options.split_commas,
    help="Only allowed, denied, limited, blocked or failed.",
)
@click.option(
    "--kind",
    "kinds",
    metavar="KIND",
    multiple=True,
    callback=vault_options.split_commas,
    help="Only dns, connection, request, admin or dropped.",
)
@vault_options.since
@vault_options.until
@click.option("--verify", is_flag=True, help="Check the whole log's hash chain instead.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one record a line.")
def audit(
    sandbox_id: str | None,
    follow: bool,
    last: int | None,
    after: int,
    scope: str | None,
    verify: bool,
    as_json: bool,
    **conditions: Any,
) -> None:
    """Show egress decisions, uses of secrets and administrative changes, oldest first.

    --search, --host, --outcome, --kind, --since and --until make it a search, newest first.
    """
    conditions = {name: value for name, value in conditions.items() if value not in (None, [])}
    if conditions and (verify or follow):
        raise click.UsageError("A search cannot go with --verify or --follow.")
    if verify:
        if follow or last is not None:
            raise click.UsageError("--verify cannot go with --follow or --last.")
        _verify(after, as_json)
        return
    log = Client.default().audit
    if sandbox_id is not None and not list(log.records(sandbox_id or "-", last=1)):
        Sandbox.connect(sandbox_id)  # A mistyped id must not pass for a quiet sandbox.
    records: Iterable[AuditRecord]
    if conditions and last != 0:
        records = log.search(
            sandbox_id=sandbox_id, scope=scope, after=after, limit=last, **conditions
        )
    else:
        records = log.records(sandbox_id, scope=scope, after=after, last=last, follow=follow)
    for record in records:
        if as_json:
            output.print_json_line(record)
        else:
            output.print_line(_line(record))


def _verify(after: int, as_json: bool) -> None:
    result = Client.default().audit.verify(after=after)
    if as_json:
        output.print_json(result)
    elif result.intact:
        output.print_line(f"The audit log is intact: {result.records} records verified.")
    else:
        output.print_line(f"The audit log was altered. {result.problem}")
        output.note(f"To check what follows, add --after {result.last_sequence}.")
    click.get_current_context().exit(int(not result.intact))


def _what(record: AuditRecord) -> list[str]:
    if record.kind == "admin":
        return [record.action, record.subject, f"in {record.scope}" * bool(record.scope)]
    host = f"[{record.host}]" if ":" in record.host else record.host
    if record.port and record.port != _USUAL_PORTS.get(record.protocol):
        host += f":{record.port}"
    if record.kind == "request":
        return [record.method, f"{record.protocol or 'https'}://{host}{record.path}"]
    return [record.action or record.kind, record.protocol, host]


def _line(record: AuditRecord) -> str:
    plain = record.outcome == "allowed" and record.kind != "admin" and not record.reason
    why = f"rule {record.rule}" if plain and record.rule else record.reason
    what = [
        *_what(record),
        f"x{record.count}" * (record.count > 1),
        f"with {','.join(record.secrets)}" * bool(record.secrets),
        f"({why})" * bool(why),
    ]
    who = record.sandbox_id or record.key_id or "-"
    head = f"{record.sequence:>6}  {output.time_text(record.time)}  {who:20}  {record.outcome:7}"
    return f"{head}  {' '.join(filter(None, what))}"
