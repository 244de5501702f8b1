"""The HTTP status of each error."""

from grpc import StatusCode

from caisson_lib.base.errors import CaissonError, Reason

_BY_CODE = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.FAILED_PRECONDITION: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.ABORTED: 502,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


class BodyTooLargeError(CaissonError):
    def __init__(self, limit: int) -> None:
        super().__init__(
            Reason.LIMIT_EXCEEDED,
            f"The JSON body is over {limit >> 20} MiB. Send large data as a file.",
        )


def http_status(error: CaissonError) -> int:
    if isinstance(error, BodyTooLargeError):
        return 413
    return 507 if error.reason == Reason.DISK_FULL else _BY_CODE.get(error.code, 500)


def retry_headers(error: Exception) -> dict[str, str]:
    seconds = error.retry_after if isinstance(error, CaissonError) else 0
    return {"retry-after": str(seconds)} if seconds else {}
