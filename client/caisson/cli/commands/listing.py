"""`ls`. It is typed so often that it loads the SDK only when it has to."""

from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import click

from caisson.cli import fast_path, options, output

STATES = ("starting", "running", "paused", "suspended", "lost", "deleted")
_STATE_PREFIX = "SANDBOX_STATE_"
_MAX_PAGE = 1000
_MAX_REASON = 80


class _Row(NamedTuple):
    id: str
    state: str
    template: str
    cpus: int
    memory: str
    age: str
    labels: str


@click.command()
@click.option("-a", "--all", "everything", is_flag=True, help="Include deleted sandboxes.")
@click.option(
    "--state",
    "states",
    type=click.Choice(STATES, case_sensitive=False),
    multiple=True,
    help="Only those in this state.",
)
@options.labels("Only those with this label.")
@click.option("-q", "--quiet", is_flag=True, help="Print only ids.")
@output.json_option
def ls(
    everything: bool, states: tuple[str, ...], labels: dict[str, str], quiet: bool, as_json: bool
) -> None:
    """List sandboxes, newest first."""
    states = states or STATES * everything
    if as_json:
        output.print_json(_records(states, labels))
        return
    rows = _rows_by_fast_path(states, labels)
    if rows is None:
        rows = [
            _row(
                r.id,
                _state(r.state, vars(r)),
                r.template_name or r.template,
                vars(r.shape),
                r.create_time,
                r.labels,
            )
            for r in _records(states, labels)
        ]
    if quiet:
        for row in rows:
            output.print_line(row.id)
    else:
        output.print_table([name.upper() for name in _Row._fields], rows)


def _records(states: Any, labels: dict[str, str]) -> list[Any]:
    from caisson._sync.sandbox import Sandbox  # Slow to import.

    return [box.info for box in Sandbox.list(states=states, labels=labels)]


def _rows_by_fast_path(states: tuple[str, ...], labels: dict[str, str]) -> list[_Row] | None:
    """None unless one plain reply holds them all."""
    query = {
        "states": [_STATE_PREFIX + state.upper() for state in states],
        "labels": [f"{key}={value}" for key, value in labels.items()],
        "page_size": _MAX_PAGE,
    }
    page = fast_path.get(f"/v1/sandboxes?{urlencode(query, doseq=True, quote_via=quote)}")
    try:
        if page is None or page["next_page_token"]:
            return None
        return [
            _row(
                each["id"],
                _state(each["state"].removeprefix(_STATE_PREFIX).lower(), each),
                each["template_name"],
                each["shape"],
                datetime.fromisoformat(each["create_time"]),
                each["labels"],
            )
            for each in page["sandboxes"]
        ]
    except (LookupError, TypeError, ValueError, AttributeError):
        return None


def _state(state: str, sandbox: dict[str, Any]) -> str:
    """With what would be a surprise, given the state alone."""
    if any(map(sandbox.get, ("waits_for_store", "held", "preempted"))):
        return f"{state} ({sandbox['state_reason'][:_MAX_REASON].rstrip('.')})"
    return state + " (recovering)" * bool(sandbox.get("recovering"))


def _row(
    id: str,
    state: str,
    template: str,
    shape: dict[str, int],
    made: datetime,
    labels: dict[str, str],
) -> _Row:
    memory, age = output.size_text(shape["memory_mib"] << 20), output.age_text(made)
    return _Row(id, state, template, shape["cpus"], memory, age, output.labels_text(labels))
