"""Turns the SDK's arguments into the API's messages. No I/O but reading a policy file."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TypeAlias, TypeVar, get_args

from google.protobuf.timestamp_pb2 import Timestamp

from caisson._model.units import Duration, Size, mebibytes, seconds
from caisson.errors import ImpossibleSizeError, InvalidArgumentError
from caisson.records import Volume
from caisson.records.vault import AuditKind, AuditOutcome, Limit
from caisson_proto.api.v1 import audit_pb2, process_pb2, route_pb2, sandbox_pb2, scope_pb2
from caisson_proto.api.v1.policy_pb2 import Policy, Rule

T = TypeVar("T")

Command: TypeAlias = str | Sequence[str]
LocalPath: TypeAlias = str | os.PathLike[str]
Rules: TypeAlias = Iterable[str | Rule]

MAX_BUDGET = 10**15
_MAX_UINT32 = 2**32 - 1


def several(values: Iterable[T]) -> list[T | str]:
    """Takes a lone string as one item, not as its letters."""
    return [values] if isinstance(values, str) else list(values)


def whole_number(name: str, value: int, low: int, high: int) -> int:
    if not isinstance(value, int) or not low <= value <= high:
        raise InvalidArgumentError(
            f"{name} must be a whole number from {low} to {high}, not {value!r}."
        )
    return value


def strings(name: str, values: Mapping[str, str] | None) -> Mapping[str, str]:
    for key, value in (values or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise InvalidArgumentError(f"{name} takes only strings; convert {key!r} with str().")
    return values or {}


def shape(cpus: int | None, memory: Size | None, disk: Size | None) -> sandbox_pb2.Shape:
    if cpus is not None and (not isinstance(cpus, int) or cpus < 1):
        raise InvalidArgumentError(f"cpus must be a whole number above zero, not {cpus!r}.")
    memory_mib, disk_mib = (0 if size is None else mebibytes(size) for size in (memory, disk))
    if max(cpus or 0, memory_mib, disk_mib) > _MAX_UINT32:
        raise ImpossibleSizeError(
            "No worker is that large. A size with no unit is in MiB; write one such as 2G."
        )
    return sandbox_pb2.Shape(cpus=cpus or 0, memory_mib=memory_mib, disk_mib=disk_mib)


def timers(
    idle_pause: Duration | None,
    idle_suspend: Duration | None,
    lifetime: Duration | None,
    checkpoint_every: Duration | None,
) -> sandbox_pb2.Timers:
    pause, suspend, life, checkpoint = (
        None if duration is None else math.ceil(seconds(duration))
        for duration in (idle_pause, idle_suspend, lifetime, checkpoint_every)
    )
    return sandbox_pb2.Timers(
        idle_pause_seconds=pause,
        idle_suspend_seconds=suspend,
        lifetime_seconds=life,
        checkpoint_seconds=checkpoint,
    )


def policy(
    base: Policy | LocalPath | None,
    allow: Rules,
    deny: Rules,
    record: str | None = None,
    replay: str | None = None,
) -> Policy:
    merged = Policy()
    if isinstance(base, Policy):
        merged.CopyFrom(base)
    elif base is not None:
        from caisson._inputs.policy_file import load_policy  # TOML is slow to import.

        try:
            merged.CopyFrom(load_policy(base))
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
    for rules, extra in ((merged.allow, allow), (merged.deny, deny)):
        rules.extend(Rule(host=rule) if isinstance(rule, str) else rule for rule in several(extra))
    merged.record = merged.record if record is None else _recording("record", record)
    merged.replay = merged.replay if replay is None else _recording("replay", replay)
    return merged


def _recording(argument: str, name: str) -> str:
    """An unset variable must not turn a replay into live traffic."""
    if not isinstance(name, str) or not name.strip():
        raise InvalidArgumentError(f"{argument} takes the name of a recording, not {name!r}.")
    return name


def mounts(volumes: Mapping[str, str | Volume] | None) -> list[sandbox_pb2.VolumeMount]:
    found = []
    for path, volume in (volumes or {}).items():
        name, _, access = (volume if isinstance(volume, str) else volume.name).partition(":")
        if not path.startswith("/") or access not in ("", "ro", "rw"):
            raise InvalidArgumentError(
                'Volumes map an absolute path to a name, as in {"/data": "NAME"} or '
                f'{{"/data": "NAME:ro"}}, not {path!r} to {volume!r}.'
            )
        found.append(sandbox_pb2.VolumeMount(volume=name, path=path, read_only=access == "ro"))
    return found


def label_filters(labels: Mapping[str, str] | None) -> list[str]:
    return [f"{key}={value}" for key, value in strings("labels", labels).items()]


def states(names: Iterable[str]) -> list[sandbox_pb2.SandboxState.ValueType]:
    known = {
        name.removeprefix("SANDBOX_STATE_").lower(): value
        for name, value in sandbox_pb2.SandboxState.items()
        if value
    }
    try:
        return [known[name.lower()] for name in several(names)]
    except KeyError as error:
        raise InvalidArgumentError(
            f"{error} is not a state. Choose from {', '.join(known)}."
        ) from None


def command(
    words: Command,
    env: Mapping[str, str] | None,
    cwd: str | None,
    user: str | None,
    timeout: Duration | None,
) -> process_pb2.Command:
    argv = ["/bin/bash", "-c", words] if isinstance(words, str) else list(words)
    if not argv or not all(isinstance(word, str) for word in argv):
        raise InvalidArgumentError(
            "A command is a string for the shell, or a list of strings that starts with a program."
        )
    return process_pb2.Command(
        argv=argv,
        env=strings("env", env),
        cwd=cwd or "",
        user=user or "",
        timeout_ms=math.ceil(seconds(timeout or 0) * 1000),
    )


def terminal_size(columns: int, rows: int) -> process_pb2.TerminalSize:
    return process_pb2.TerminalSize(
        columns=whole_number("columns", columns, 1, 65535),
        rows=whole_number("rows", rows, 1, 65535),
    )


def budget(requests: int | None) -> int | None:
    return None if requests is None else whole_number("budget", requests, 0, MAX_BUDGET)


def sequence(after: int) -> int:
    return whole_number("after", after, 0, 2**63 - 1)


def scope(path: str | None) -> str:
    """Records spell the root as the empty path, which a request would take for the key's own."""
    return "" if path is None else path or "/"


def secret_value(text: str) -> str:
    # Protobuf's own errors would quote the value.
    try:
        return str.encode(text).decode()
    except (TypeError, UnicodeError):
        raise InvalidArgumentError("A secret's value must be a string of valid text.") from None


def role(name: str) -> route_pb2.Role.ValueType:
    if name.lower() not in ("read", "use", "admin"):
        raise InvalidArgumentError(f"{name!r} is not a role. Choose read, use or admin.")
    return route_pb2.Role.Value(f"ROLE_{name.upper()}")


def limit(record: Limit) -> scope_pb2.Limit:
    return scope_pb2.Limit(
        secret=record.secret,
        per_sandbox=record.per_sandbox,
        rate=record.rate,
        budget=budget(record.budget),
    )


def moment(given: datetime | None) -> Timestamp | None:
    if given is None:
        return None
    stamp = Timestamp()
    stamp.FromDatetime(given.astimezone(UTC))
    return stamp


def outcomes(names: Iterable[str]) -> list[audit_pb2.AuditOutcome.ValueType]:
    return list(map(audit_pb2.AuditOutcome.Value, _enum_names("outcome", AuditOutcome, names)))


def kinds(names: Iterable[str]) -> list[audit_pb2.AuditKind.ValueType]:
    return list(map(audit_pb2.AuditKind.Value, _enum_names("kind", AuditKind, names)))


def _enum_names(what: str, choices: Any, names: Iterable[str]) -> list[str]:
    wanted = [name.strip().lower() for name in several(names)]
    for name in wanted:
        if name not in get_args(choices):
            known = ", ".join(get_args(choices))
            raise InvalidArgumentError(f"A record's {what} is never {name!r}. Choose from {known}.")
    return [f"AUDIT_{what}_{name}".upper() for name in wanted]
