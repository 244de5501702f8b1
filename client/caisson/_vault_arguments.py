"""Turns the arguments of the calls on secrets, scopes and keys into the API's values."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, get_args

from google.protobuf.timestamp_pb2 import Timestamp

from caisson._arguments import several, whole_number
from caisson.errors import InvalidArgumentError
from caisson.vault_records import AuditKind, AuditOutcome, Limit
from caisson_proto.api.v1 import audit_pb2, route_pb2, scope_pb2

MAX_BUDGET = 10**15


def budget(requests: int | None) -> int | None:
    return None if requests is None else whole_number("budget", requests, 0, MAX_BUDGET)


def sequence(after: int) -> int:
    return whole_number("after", after, 0, 2**63 - 1)


def scope(path: str | None) -> str:
    """Records spell the root as the empty path, which a request would take for the key's own."""
    return "" if path is None else path or "/"


def value(text: str) -> str:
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
