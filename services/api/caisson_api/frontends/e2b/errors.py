"""Errors in the form that E2B's SDKs turn into their exceptions."""

from starlette.responses import JSONResponse, Response

from caisson_api.model.http_status import http_status, retry_headers
from caisson_lib.base.errors import CaissonError, Reason

# The SDKs repeat a call after these statuses unless told not to, even a POST.
_REPEATED = (429, 502, 503, 504)
# Not a lack of room: the call has waited, and a repeat would run into the client's timeout.
_WORTH_REPEATING = (
    Reason.RATE_LIMITED,
    Reason.UNAVAILABLE,
    Reason.NOT_RESIDENT,
)

# Harbor tries again, for as long as its trial may take, only after a 429 that has these words.
_AT_CAPACITY = "The maximum number of concurrent sandboxes has been reached."


class E2bError(Exception):
    """A failure for which E2B has a status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


def unsupported(option: str, instead: str = "Leave it out.") -> E2bError:
    return E2bError(400, f"Caisson does not support {option}. {instead}")


def message_of(error: E2bError | CaissonError) -> str:
    """A quota that the call could never fit has no `retry_after`, and is left as it is."""
    full = (Reason.NO_CAPACITY, Reason.QUOTA_EXCEEDED)
    if isinstance(error, CaissonError) and error.reason in full and error.retry_after:
        return f"{_AT_CAPACITY} {error.message}"
    return error.message


def error_response(error: E2bError | CaissonError) -> Response:
    if isinstance(error, E2bError):
        status, repeat = error.status, False
    else:
        # On E2B a sandbox whose VM has died is gone.
        status = 404 if error.reason == Reason.SANDBOX_LOST else http_status(error)
        # The SDKs take 429 for a rate limit, and adapters then try again.
        if status == 429 and error.reason == Reason.LIMIT_EXCEEDED:
            status = 400
        repeat = error.reason in _WORTH_REPEATING
    headers = (
        {"should-retry": "false"} if status in _REPEATED and not repeat else retry_headers(error)
    )
    return JSONResponse({"code": status, "message": message_of(error)}, status, headers)
