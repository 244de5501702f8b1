"""Turns the SDK's arguments into the API's messages. No I/O but reading a policy file."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from caisson.errors import ImpossibleSizeError, InvalidArgumentError
from caisson.records import Volume
from caisson.units import Duration, Size, mebibytes, seconds
from caisson_proto.api.v1 import process_pb2, sandbox_pb2
from caisson_proto.api.v1.policy_pb2 import Policy, Rule

T = TypeVar("T")

Command: TypeAlias = str | Sequence[str]
LocalPath: TypeAlias = str | os.PathLike[str]
Rules: TypeAlias = Iterable[str | Rule]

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
    idle_pause: Duration | None, idle_suspend: Duration | None, lifetime: Duration | None
) -> sandbox_pb2.Timers:
    pause, suspend, life = (
        None if duration is None else math.ceil(seconds(duration))
        for duration in (idle_pause, idle_suspend, lifetime)
    )
    return sandbox_pb2.Timers(
        idle_pause_seconds=pause, idle_suspend_seconds=suspend, lifetime_seconds=life
    )


def policy(base: Policy | LocalPath | None, allow: Rules, deny: Rules) -> Policy:
    merged = Policy()
    if isinstance(base, Policy):
        merged.CopyFrom(base)
    elif base is not None:
        from caisson.policy_file import load_policy

        try:
            merged.CopyFrom(load_policy(base))
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
    for rules, extra in ((merged.allow, allow), (merged.deny, deny)):
        rules.extend(Rule(host=rule) if isinstance(rule, str) else rule for rule in several(extra))
    return merged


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
