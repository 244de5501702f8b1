"""How a host, rule, path or binding is refused."""

from caisson_lib.base.errors import CaissonError, Reason


class PolicyError(CaissonError):
    def __init__(self, message: str) -> None:
        super().__init__(Reason.INVALID_ARGUMENT, message)


def quoted(text: str) -> str:
    """Others' text as it may stand in a message: short, and with no control characters."""
    return repr(text if len(text) <= 120 else text[:120] + "...")
