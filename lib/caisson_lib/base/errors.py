"""The one exception that crosses services, and its form in gRPC."""

from collections.abc import Sequence

import grpc
from google.protobuf.message import DecodeError

from caisson_proto.api.v1 import error_pb2

TRAILER = "caisson-error-bin"
# gRPC drops a call whose trailers pass 8 KiB; the message travels twice, once percent-encoded.
_MAX_MESSAGE_BYTES = 1500
# No one knows when a sandbox will end, and asking again is cheap.
_NO_CAPACITY_SECONDS = 1


class Reason:
    """Short names for the values of `caisson.api.v1.ErrorReason`."""

    INTERNAL = error_pb2.ERROR_REASON_INTERNAL
    UNAVAILABLE = error_pb2.ERROR_REASON_UNAVAILABLE
    DEADLINE_EXCEEDED = error_pb2.ERROR_REASON_DEADLINE_EXCEEDED
    UNAUTHENTICATED = error_pb2.ERROR_REASON_UNAUTHENTICATED
    PERMISSION_DENIED = error_pb2.ERROR_REASON_PERMISSION_DENIED
    INVALID_ARGUMENT = error_pb2.ERROR_REASON_INVALID_ARGUMENT
    NOT_FOUND = error_pb2.ERROR_REASON_NOT_FOUND
    SANDBOX_NOT_FOUND = error_pb2.ERROR_REASON_SANDBOX_NOT_FOUND
    TEMPLATE_NOT_FOUND = error_pb2.ERROR_REASON_TEMPLATE_NOT_FOUND
    FILE_NOT_FOUND = error_pb2.ERROR_REASON_FILE_NOT_FOUND
    PROCESS_NOT_FOUND = error_pb2.ERROR_REASON_PROCESS_NOT_FOUND
    ALREADY_EXISTS = error_pb2.ERROR_REASON_ALREADY_EXISTS
    IMPOSSIBLE_SIZE = error_pb2.ERROR_REASON_IMPOSSIBLE_SIZE
    NO_CAPACITY = error_pb2.ERROR_REASON_NO_CAPACITY
    WRONG_STATE = error_pb2.ERROR_REASON_WRONG_STATE
    SANDBOX_LOST = error_pb2.ERROR_REASON_SANDBOX_LOST
    GUEST_FAULT = error_pb2.ERROR_REASON_GUEST_FAULT
    DISK_FULL = error_pb2.ERROR_REASON_DISK_FULL
    TEMPLATE_NOT_READY = error_pb2.ERROR_REASON_TEMPLATE_NOT_READY
    TEMPLATE_BUILD_FAILED = error_pb2.ERROR_REASON_TEMPLATE_BUILD_FAILED
    POLICY_REFUSED = error_pb2.ERROR_REASON_POLICY_REFUSED
    LIMIT_EXCEEDED = error_pb2.ERROR_REASON_LIMIT_EXCEEDED
    SNAPSHOT_CORRUPT = error_pb2.ERROR_REASON_SNAPSHOT_CORRUPT
    SNAPSHOT_INCOMPATIBLE = error_pb2.ERROR_REASON_SNAPSHOT_INCOMPATIBLE
    NOT_RESIDENT = error_pb2.ERROR_REASON_NOT_RESIDENT
    PORT_CLOSED = error_pb2.ERROR_REASON_PORT_CLOSED
    CONTEXT_NOT_FOUND = error_pb2.ERROR_REASON_CONTEXT_NOT_FOUND
    UNKNOWN_USER = error_pb2.ERROR_REASON_UNKNOWN_USER
    QUOTA_EXCEEDED = error_pb2.ERROR_REASON_QUOTA_EXCEEDED
    RATE_LIMITED = error_pb2.ERROR_REASON_RATE_LIMITED
    STORE_UNAVAILABLE = error_pb2.ERROR_REASON_STORE_UNAVAILABLE


_CODES = {
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
    Reason.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.DEADLINE_EXCEEDED: grpc.StatusCode.DEADLINE_EXCEEDED,
    Reason.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Reason.PERMISSION_DENIED: grpc.StatusCode.PERMISSION_DENIED,
    Reason.INVALID_ARGUMENT: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.SANDBOX_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.TEMPLATE_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.FILE_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.PROCESS_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.ALREADY_EXISTS: grpc.StatusCode.ALREADY_EXISTS,
    Reason.IMPOSSIBLE_SIZE: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.NO_CAPACITY: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.WRONG_STATE: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.SANDBOX_LOST: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.GUEST_FAULT: grpc.StatusCode.ABORTED,
    Reason.DISK_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.TEMPLATE_NOT_READY: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.TEMPLATE_BUILD_FAILED: grpc.StatusCode.INTERNAL,
    Reason.POLICY_REFUSED: grpc.StatusCode.PERMISSION_DENIED,
    Reason.LIMIT_EXCEEDED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.SNAPSHOT_CORRUPT: grpc.StatusCode.DATA_LOSS,
    Reason.SNAPSHOT_INCOMPATIBLE: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.NOT_RESIDENT: grpc.StatusCode.UNAVAILABLE,
    Reason.PORT_CLOSED: grpc.StatusCode.ABORTED,
    Reason.CONTEXT_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.UNKNOWN_USER: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.QUOTA_EXCEEDED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.RATE_LIMITED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.STORE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}
# For errors that gRPC raises itself, which have no trailer.
_TRANSPORT_REASONS = {
    grpc.StatusCode.UNAVAILABLE: Reason.UNAVAILABLE,
    grpc.StatusCode.CANCELLED: Reason.UNAVAILABLE,
    # A stream that was reset or broke off. The peer may be doing the work all the same.
    grpc.StatusCode.INTERNAL: Reason.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN: Reason.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED: Reason.DEADLINE_EXCEEDED,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Reason.LIMIT_EXCEEDED,
}


class CaissonError(Exception):
    """A failure that the caller is told of. The message names the cause and the fix."""

    def __init__(
        self, reason: error_pb2.ErrorReason.ValueType, message: str, retry_after: int = 0
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.retry_after = retry_after or _NO_CAPACITY_SECONDS * (reason == Reason.NO_CAPACITY)

    @property
    def code(self) -> grpc.StatusCode:
        return _CODES.get(self.reason, grpc.StatusCode.UNKNOWN)

    def to_proto(self) -> error_pb2.Error:
        message = self.message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        return error_pb2.Error(
            reason=self.reason, message=message, retry_after_seconds=self.retry_after or None
        )


def from_rpc_error(error: grpc.aio.AioRpcError, peer: str) -> CaissonError:
    trailers: Sequence[tuple[str, str | bytes]] = tuple(error.trailing_metadata() or ())
    for key, value in trailers:
        if key == TRAILER and isinstance(value, bytes):
            try:
                detail = error_pb2.Error.FromString(value)
            except DecodeError:
                break
            return CaissonError(detail.reason, detail.message, detail.retry_after_seconds)
    reason = _TRANSPORT_REASONS.get(error.code(), Reason.INTERNAL)
    return CaissonError(
        reason,
        f"The {peer} service did not answer ({error.code().name.lower()}). "
        "Try again; if it lasts, run `caisson doctor`.",
    )
