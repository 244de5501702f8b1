"""Who the current call is for. The api sets it; `dial` and `serve` carry it between services."""

from contextvars import ContextVar

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.caller_pb2 import Caller

METADATA_KEY = "caisson-caller-bin"

CALLER: ContextVar[Caller | None] = ContextVar("caller", default=None)


def current_caller() -> Caller:
    caller = CALLER.get()
    if caller is None:
        raise CaissonError(Reason.UNAUTHENTICATED, "This call must come through the api.")
    return caller


def require_root(to: str) -> None:
    if current_caller().scope:
        raise CaissonError(Reason.PERMISSION_DENIED, f"Only a key of the root scope can {to}.")
