"""Applies the rules that the protos declare."""

import protovalidate
from google.protobuf.message import Message

from caisson_lib.base.errors import CaissonError, Reason

_NAME = "use up to 128 letters, digits, '.', '_' and '-', starting with a letter or a digit"
# What each pattern of the public API asks for.
PATTERNS = {
    r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$": _NAME,
    r"^([A-Za-z0-9][A-Za-z0-9._-]{0,127})?$": _NAME,
    r"^[A-Za-z0-9_.-]{1,253}$": "use up to 253 letters, digits, '.', '_' and '-'",
    r"^[^=\x00]+$": "a variable's name cannot be empty, or hold '=' or a NUL character",
    r"^[^=\x00]+=": "write each as name=value",
    r"^([0-9a-f]{32})?$": "give the id that CreateHeaderSet returned",
    r"^([A-Za-z0-9._:\[\]-]|\$\{PORT\})*$": (
        "give a host and perhaps a port, such as localhost:${PORT}"
    ),
}


def validate(message: Message) -> None:
    """Raises INVALID_ARGUMENT naming each field at fault, and never quoting a value."""
    problems = []
    for violation in protovalidate.collect_violations(message)[:5]:
        path = violation.proto.field
        field = ".".join(element.field_name for element in path.elements) if path else "request"
        pattern = violation.rule_value if violation.proto.rule_id == "string.pattern" else ""
        problems.append(f"{field}: {PATTERNS.get(str(pattern), violation.proto.message)}")
    if problems:
        raise CaissonError(Reason.INVALID_ARGUMENT, "; ".join(problems))
