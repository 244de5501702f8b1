"""Failures that the caller is told of."""

import errno
import os

from caisson_proto.api.v1 import error_pb2

INTERNAL = error_pb2.ERROR_REASON_INTERNAL
PERMISSION_DENIED = error_pb2.ERROR_REASON_PERMISSION_DENIED
INVALID_ARGUMENT = error_pb2.ERROR_REASON_INVALID_ARGUMENT
UNKNOWN_USER = error_pb2.ERROR_REASON_UNKNOWN_USER
FILE_NOT_FOUND = error_pb2.ERROR_REASON_FILE_NOT_FOUND
PROCESS_NOT_FOUND = error_pb2.ERROR_REASON_PROCESS_NOT_FOUND
ALREADY_EXISTS = error_pb2.ERROR_REASON_ALREADY_EXISTS
WRONG_STATE = error_pb2.ERROR_REASON_WRONG_STATE
DISK_FULL = error_pb2.ERROR_REASON_DISK_FULL
LIMIT_EXCEEDED = error_pb2.ERROR_REASON_LIMIT_EXCEEDED
PORT_CLOSED = error_pb2.ERROR_REASON_PORT_CLOSED

MAX_MESSAGE_CHARACTERS = 1000

MORE_MEMORY = "`caisson resize ID --memory SIZE --cold`"

_FREE_RESOURCES = f"End some of the sandbox's processes, or give it more memory: {MORE_MEMORY}."
_FREE_SPACE = "Remove some files. If the sandbox's own disk is full, grow it with "
_FREE_SPACE += "`caisson resize ID --disk SIZE`."
_BY_ERRNO = {
    errno.ENOENT: (FILE_NOT_FOUND, ""),
    errno.EACCES: (PERMISSION_DENIED, "Change its permissions, or act as user root."),
    errno.EPERM: (PERMISSION_DENIED, "Change its owner, or act as user root."),
    errno.EROFS: (PERMISSION_DENIED, ""),
    errno.EEXIST: (ALREADY_EXISTS, ""),
    errno.ENOTEMPTY: (ALREADY_EXISTS, ""),
    errno.ENOSPC: (DISK_FULL, _FREE_SPACE),
    errno.EDQUOT: (DISK_FULL, "Remove some files."),
    errno.EBUSY: (WRONG_STATE, ""),
    errno.ETXTBSY: (WRONG_STATE, ""),
    errno.ENOEXEC: (INVALID_ARGUMENT, "A script needs a first line such as #!/bin/sh."),
    errno.E2BIG: (INVALID_ARGUMENT, "Pass large input on stdin or in a file."),
    errno.EFBIG: (LIMIT_EXCEEDED, ""),
    errno.EAGAIN: (LIMIT_EXCEEDED, _FREE_RESOURCES),
    errno.ENOMEM: (LIMIT_EXCEEDED, _FREE_RESOURCES),
    errno.EMFILE: (LIMIT_EXCEEDED, _FREE_RESOURCES),
    errno.ENFILE: (LIMIT_EXCEEDED, _FREE_RESOURCES),
    errno.EIO: (INTERNAL, ""),
}


class AgentError(Exception):
    def __init__(self, reason: error_pb2.ErrorReason.ValueType, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def to_proto(self) -> error_pb2.Error:
        message = as_text(str(self))[:MAX_MESSAGE_CHARACTERS]
        return error_pb2.Error(reason=self.reason, message=message)


def from_os_error(error: OSError, action: str) -> AgentError:
    """`action` completes "Cannot ...", as in "read /etc/shadow"."""
    reason, fix = _BY_ERRNO.get(error.errno or 0, (INVALID_ARGUMENT, ""))
    cause = os.strerror(error.errno) if error.errno else str(error)
    if len(action) > 600:
        action = f"{action[:300]}...{action[-300:]}"
    return AgentError(reason, f"Cannot {action}: {cause}. {fix}".rstrip())


def as_text(name: str) -> str:
    r"""Protobuf strings must be UTF-8 and file names need not be: other bytes show as \xNN."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
