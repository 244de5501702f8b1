"""What a secret's name and value may be, and what others are shown of it."""

import re

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import within
from caisson_lib.policy import SecretBinding
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.secret_pb2 import AttachedHeader, Binding, Secret

MAX_VALUE_BYTES = 16384
# Begins the names of header sets' members. No other name has a dot.
MEMBER_PREFIX = "headers."
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_CREDENTIAL = re.compile(r"auth|cookie|credential|key|passw|secret|session|signature|token", re.I)
_SHORTEST = 8
_SCHEME = re.compile(r"(?:Basic|Bearer|Token) +(?=\S)", re.I)


def parse_name(text: str) -> str:
    if not _NAME.fullmatch(name := text.strip()):
        # The text is not repeated, as it may be NAME=VALUE.
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            "A secret's name is also its environment variable: up to 128 letters, digits and '_', "
            "not starting with a digit, such as GITHUB_TOKEN. Its value is given apart.",
        )
    return name


def parse_value(text: str) -> bytes:
    # HTTP drops the space around a header's value, so it could never be part of a credential.
    value = text.removeprefix("\ufeff").strip()
    if not value:
        problem = "is empty. Give it one"
    elif _CONTROL.search(value):
        problem = (
            "has a line break or control character, which no header can carry. Give one line, "
            "or name its kind if it is a key file"
        )
    elif len(value.encode()) > MAX_VALUE_BYTES:
        problem = f"is longer than {MAX_VALUE_BYTES} bytes. Give only the credential itself"
    else:
        return value.encode()
    raise CaissonError(Reason.INVALID_ARGUMENT, f"The secret's value {problem}.")


def shown_to(secret: Secret, caller: Caller) -> Secret:
    """A scope below learns where it may send a secret, and nothing of how others use it."""
    if within(secret.scope, caller.scope):
        return secret
    binding = secret.binding
    return Secret(
        name=secret.name,
        scope=secret.scope,
        binding=Binding(
            hosts=binding.hosts,
            methods=binding.methods,
            paths=binding.paths,
            in_query=binding.in_query,
            in_path=binding.in_path,
            allow_guest_credentials=binding.allow_guest_credentials,
            kind=binding.kind,
        ),
        create_time=secret.create_time,
        update_time=secret.update_time,
        shared=True,
        inherited=True,
    )


def is_member(name: str) -> bool:
    return name.startswith(MEMBER_PREFIX)


def is_credential(binding: Binding, value: bytes) -> bool:
    """To hide echoes of any other header, such as `X-Max-Tokens: 100`, would mangle replies."""
    return len(value) >= _SHORTEST and bool(_CREDENTIAL.search(binding.header.partition(":")[0]))


def parse_header(header: AttachedHeader) -> tuple[Binding, bytes]:
    """A scheme goes in the binding, so that an echo of the bare token is hidden too."""
    value = parse_value(header.value)
    scheme = found[0] if (found := _SCHEME.match(value.decode())) else ""
    if ":" in header.name:
        raise CaissonError(Reason.INVALID_ARGUMENT, "A header's name cannot hold a colon.")
    binding = Binding(hosts=[header.host], header=f"{header.name}: {scheme}{{}}")
    return SecretBinding(binding).to_proto(), value[len(scheme) :]
