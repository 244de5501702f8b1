"""What the SDK raises: one class for each `ErrorReason` of the API, and `CommandError`."""

from typing import TYPE_CHECKING, ClassVar

from caisson._text import printable

if TYPE_CHECKING:
    from caisson.records import Result

_BY_REASON: dict[str, type["CaissonError"]] = {}


class CaissonError(Exception):
    """The base of every error. Its message names the cause and the fix."""

    reason: ClassVar[str] = "unspecified"
    trace_id: str = ""
    """Finds the call in the server's logs and traces. Empty if no server answered."""
    retry_after: int = 0
    """The seconds that the server asked to be given before another try, if it did."""

    def __init_subclass__(cls, reason: str | None = None) -> None:
        if reason:
            cls.reason = reason
            _BY_REASON[reason] = cls


class InternalError(CaissonError, reason="internal"):
    """A fault in Caisson itself."""


class UnavailableError(CaissonError, reason="unavailable"):
    """Caisson could not be reached, even after retries."""


class NotResidentError(UnavailableError, reason="not_resident"):
    """The sandbox was between workers or states, and nothing was done."""


class DeadlineExceededError(CaissonError, TimeoutError, reason="deadline_exceeded"):
    """A call or a wait ran out of time."""


class UnauthenticatedError(CaissonError, reason="unauthenticated"):
    """The API key is missing, unknown, expired or revoked."""


class PermissionDeniedError(CaissonError, reason="permission_denied"):
    """The key's role, or a file's permissions in the sandbox, do not allow the call."""


class PolicyRefusedError(PermissionDeniedError, reason="policy_refused"):
    """The policy asks for more than the scope's ceiling allows."""


class InvalidArgumentError(CaissonError, ValueError, reason="invalid_argument"):
    """An argument is malformed or out of range."""


class ImpossibleSizeError(InvalidArgumentError, reason="impossible_size"):
    """No worker could hold a sandbox of this size, even when empty."""


class UnknownUserError(InvalidArgumentError, reason="unknown_user"):
    """The sandbox has no such user."""


class NotFoundError(CaissonError, reason="not_found"):
    """No such scope, key, secret, snapshot or volume; also the base of the next five."""


class SandboxNotFoundError(NotFoundError, reason="sandbox_not_found"):
    """No such sandbox, or it is outside the key's scope."""


class TemplateNotFoundError(NotFoundError, reason="template_not_found"):
    """No template or snapshot has this name."""


class PathNotFoundError(NotFoundError, FileNotFoundError, reason="file_not_found"):
    """No such file or folder in the sandbox."""


class ProcessNotFoundError(NotFoundError, reason="process_not_found"):
    """No running or lately ended process has this pid."""


class ContextNotFoundError(NotFoundError, reason="context_not_found"):
    """The sandbox has no context with this id."""


class PortClosedError(CaissonError, reason="port_closed"):
    """Nothing in the sandbox listens on the port, or its server reset the connection."""


class AlreadyExistsError(CaissonError, reason="already_exists"):
    """The name or path is taken."""


class NoCapacityError(CaissonError, reason="no_capacity"):
    """Every worker is full. Try later, or delete a sandbox."""


class WrongStateError(CaissonError, reason="wrong_state"):
    """The record's state does not allow the call."""


class SandboxLostError(CaissonError, reason="sandbox_lost"):
    """The sandbox's VM or worker is gone. It can be rolled back or deleted."""


class GuestFaultError(CaissonError, reason="guest_fault"):
    """The guest did not answer, or broke the protocol."""


class DiskFullError(CaissonError, reason="disk_full"):
    """The sandbox's disk, or the worker's, is full."""


class TemplateNotReadyError(CaissonError, reason="template_not_ready"):
    """The template has yet to be built or booted in this shape."""


class TemplateBuildFailedError(CaissonError, reason="template_build_failed"):
    """The template could not be built."""


class LimitExceededError(CaissonError, reason="limit_exceeded"):
    """A stated limit of size, number or rate was passed."""


class QuotaExceededError(LimitExceededError, reason="quota_exceeded"):
    """The scope, or one above it, has used up a quota."""


class RateLimitedError(LimitExceededError, reason="rate_limited"):
    """The scope's keys have made too many calls."""


class StoreUnavailableError(UnavailableError, reason="store_unavailable"):
    """The snapshot store did not answer, and the sandbox is as it was."""


class SnapshotCorruptError(CaissonError, reason="snapshot_corrupt"):
    """The snapshot failed its checksums, and was not booted."""


class SnapshotIncompatibleError(CaissonError, reason="snapshot_incompatible"):
    """The worker cannot run the snapshot. `resume(cold=True)` still boots from its disk."""


class CommandError(CaissonError):
    """A command that was run with `check=True` failed."""

    def __init__(self, result: "Result") -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result = self.result
        ending = "timed out" if result.timed_out else f"exited with code {result.exit_code}"
        if result.out_of_memory:
            ending = "ran out of memory, so give its sandbox more: `caisson resize` or `resize()`"
        stderr = printable(result.stderr[-2000:].strip(), lines=True)
        return f"The command {ending}." + (f" Its stderr ends:\n{stderr}" if stderr else "")


class IncompleteCopyError(CaissonError):
    """A folder was copied, apart from the entries in `skipped`, which has the reason for each."""

    def __init__(self, skipped: dict[str, str]) -> None:
        super().__init__(skipped)
        self.skipped = skipped

    def __str__(self) -> str:
        named = [f"{name[:200]!r} ({why})" for name, why in list(self.skipped.items())[:10]]
        more = len(self.skipped) - len(named)
        return f"All was copied but {', '.join(named)}{f' and {more} more' * bool(more)}."


def from_reason(reason: str, message: str, trace_id: str = "") -> CaissonError:
    """The exception for an API error. A reason from a newer server gives the base class."""
    kind = _BY_REASON.get(reason.removeprefix("ERROR_REASON_").lower(), CaissonError)
    # A message can quote what a guest said, and is likely to be printed.
    error = kind(printable(message, lines=True))
    error.trace_id = trace_id
    return error
