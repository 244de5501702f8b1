"""Applies the rules that the protos declare."""

import protovalidate
from google.protobuf.message import Message

from caisson_lib.errors import CaissonError, Reason


def validate(message: Message) -> None:
    """Raises INVALID_ARGUMENT naming each field at fault, and never quoting a value."""
    problems = []
    for violation in protovalidate.collect_violations(message)[:5]:
        path = violation.proto.field
        field = ".".join(element.field_name for element in path.elements) if path else "request"
        problems.append(f"{field}: {violation.proto.message}")
    if problems:
        raise CaissonError(Reason.INVALID_ARGUMENT, "; ".join(problems))
