"""`create`, `inspect`, `events` and `update`."""

from typing import Any

import click

from caisson._sync.client import Client
from caisson._sync.sandbox import Sandbox
from caisson.cli import options, output
from caisson_proto.api.v1.policy_pb2 import Rule


@click.command()
@options.creation
def create(**creation: Any) -> None:
    """Start a sandbox and print its id. It has no network unless you allow some."""
    output.print_line(Sandbox.create(**creation, on_progress=output.note).id)


def _rule(rule: Rule) -> str:
    return " ".join([rule.host, *rule.methods, *rule.paths])


def _timer(seconds: int) -> str:
    return output.duration_text(seconds) if seconds else "off"


@click.command()
@click.argument("sandbox_id", metavar="ID")
@output.json_option
def inspect(sandbox_id: str, as_json: bool) -> None:
    """Describe a sandbox, without waking it."""
    info = Sandbox.connect(sandbox_id).info
    if as_json:
        output.print_json(info)
        return
    emulated = " (software emulation: not a supported security boundary)" * info.emulated
    mounts = (
        f"{m.volume}:{m.path}" + ":ro" * m.read_only + " (private copy)" * m.private_copy
        for m in info.volumes
    )
    facts = {
        "id": info.id,
        "state": info.state + f" ({info.state_reason})" * bool(info.state_reason),
        "scope": info.scope,
        "template": info.template_name,
        "cpus": info.shape.cpus,
        "memory": output.size_text(info.shape.memory_mib << 20),
        "disk": output.size_text(info.shape.disk_mib << 20),
        "allow": ", ".join(
            ["all but what is denied"] * info.policy.open + [*map(_rule, info.policy.allow)]
        )
        or "nothing",
        "deny": ", ".join(map(_rule, info.policy.deny)),
        "record": info.policy.record,
        "replay": info.policy.replay,
        "secrets": ", ".join(info.secrets),
        "volumes": ", ".join(mounts),
        "ports": "public" if info.ingress.public else "private",
        "labels": output.labels_text(info.labels),
        "idle pause": _timer(info.timers.idle_pause_seconds),
        "idle suspend": _timer(info.timers.idle_suspend_seconds),
        "lifetime": _timer(info.timers.lifetime_seconds),
        "ends": output.time_text(info.end_time) if info.end_time else "",
        "lease": _timer(info.lease_seconds),
        "checkpoint every": _timer(info.timers.checkpoint_seconds),
        "last checkpoint": output.time_text(info.checkpoint_time) if info.checkpoint_time else "",
        "worker": info.worker_id,
        "driver": info.driver + emulated,
        "forked from": info.parent_id,
        "last snapshot": info.last_snapshot_id,
        "created": output.time_text(info.create_time),
    }
    output.print_table([], facts.items())


@click.command()
@click.argument("sandbox_id", metavar="[ID]", required=False)
@click.option("-f", "--follow", is_flag=True, help="Wait for new events.")
@click.option("--after", type=int, default=0, metavar="N", help="Start after this event.")
@output.json_option
def events(sandbox_id: str | None, follow: bool, after: int, as_json: bool) -> None:
    """Show changes to all sandboxes, or to one, oldest first. JSON is one object a line."""
    for event in Client.default().events(sandbox_id, after=after, follow=follow):
        if as_json:
            output.print_json_line(event)
        else:
            when = output.time_text(event.time)
            line = f"{event.sequence:<6} {when}  {event.sandbox_id}  {event.kind}  {event.detail}"
            output.print_line(line.rstrip())


@click.command()
@click.argument("sandbox_id", metavar="ID")
@options.network
@options.recordings
@click.option("--no-network", is_flag=True, help="Allow nothing.")
@click.option("--public/--private", default=None, help="Whether its ports need no token.")
@options.timers
def update(
    sandbox_id: str,
    allow: list[str],
    deny: list[str],
    policy: str | None,
    record: str | None,
    replay: str | None,
    no_network: bool,
    public: bool | None,
    **timers: float | None,
) -> None:
    """Change a live sandbox's policy, timers or ports.

    The rules given replace its whole policy, and end the connections that they forbid. With
    no rules, --record and --replay replace only its recordings.
    """
    has_rules = bool(allow or deny or policy)
    has_timers = any(timer is not None for timer in timers.values())
    has_recordings = record is not None or replay is not None
    if (has_rules or has_recordings) and no_network:
        raise click.UsageError("Give rules or --no-network, not both.")
    if not (has_rules or has_recordings or no_network or has_timers or public is not None):
        raise click.UsageError("Say what to change: rules, --no-network, a timer or --public.")
    box = Sandbox.connect(sandbox_id)
    if has_rules or no_network:
        box.set_policy(policy, allow=allow, deny=deny, record=record, replay=replay)
    elif has_recordings:
        rules = box.info.policy
        rules.record = rules.replay = ""
        box.set_policy(rules, record=record, replay=replay)
    if has_timers:
        box.set_timers(**timers)
    if public is not None:
        box.set_ingress(public=public)
