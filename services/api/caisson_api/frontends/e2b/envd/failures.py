"""File errors with envd's codes and words. No I/O.

E2B's SDKs have a type only for a missing path, so programs tell the other causes by these words.
The cause is read from the agent's message, which agents in old snapshots word the same way.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from caisson_api.frontends.e2b.envd.connect import ConnectError
from caisson_api.frontends.e2b.errors import E2bError
from caisson_lib.base.errors import CaissonError, Reason

FileOperation = Literal["read", "write", "stat", "list", "mkdir", "move", "remove", "watch"]

_MISSING = "no such file or directory"
_IS_FOLDER = "is a directory"
_NOT_FOLDER = "not a directory"
_EXISTS = "file exists"
_LOOP = "too many levels of symbolic links"
_OTHER = ""
# An HTTP status for a transfer, and otherwise a Connect code. {0} is the path and {1} the cause.
_WORDS: dict[FileOperation, dict[str, tuple[int | str, str]]] = {
    "read": {
        _MISSING: (404, "path '{0}' does not exist"),
        _IS_FOLDER: (400, "path '{0}' is a directory"),
        _OTHER: (500, "error opening file '{0}': {1}"),
    },
    "write": {
        _IS_FOLDER: (400, "path is a directory: {0}"),
        _NOT_FOLDER: (500, "error ensuring directories: path is a file: a parent of {0}"),
        "no space left on device": (507, "not enough disk space available for {0}"),
        _OTHER: (500, "error writing file: {0}: {1}"),
    },
    "stat": {
        _MISSING: ("not_found", "file not found: lstat {0}: {1}"),
        _OTHER: ("internal", "error getting file info: lstat {0}: {1}"),
    },
    "list": {
        _MISSING: ("not_found", "path not found: lstat {0}: {1}"),
        _NOT_FOLDER: ("invalid_argument", "path is not a directory: {0}"),
        _LOOP: ("failed_precondition", 'cyclic symlink or chain >255 links at "{0}"'),
        _OTHER: ("internal", "error reading directory {0}: {1}"),
    },
    "mkdir": {
        # Not `already_exists`, which tells the SDKs that all is well.
        _EXISTS: ("invalid_argument", "path already exists but it is not a directory: {0}"),
        _OTHER: ("internal", "failed to create directory: mkdir {0}: {1}"),
    },
    "move": {
        _MISSING: ("not_found", "source file not found: rename {0}: {1}"),
        # Go says this of any folder that is in the way.
        _IS_FOLDER: ("internal", "error renaming: rename {0}: file exists"),
        "directory not empty": ("internal", "error renaming: rename {0}: file exists"),
        _OTHER: ("internal", "error renaming: rename {0}: {1}"),
    },
    "remove": {_OTHER: ("internal", "error removing file or directory: {0}: {1}")},
    "watch": {
        _MISSING: ("not_found", "path {0} not found: {1}"),
        _NOT_FOLDER: ("invalid_argument", "path {0} not a directory"),
        _OTHER: ("internal", "error adding path {0} to watcher: {1}"),
    },
}
# Others concern the sandbox or the key, whatever their words.
_OF_FILES = (
    Reason.FILE_NOT_FOUND,
    Reason.INVALID_ARGUMENT,
    Reason.ALREADY_EXISTS,
    Reason.PERMISSION_DENIED,
    Reason.DISK_FULL,
    Reason.LIMIT_EXCEEDED,
    Reason.WRONG_STATE,
)
_SYSTEM_ERROR = re.compile(r"Cannot [a-z ]+ (/.*): ([A-Z][A-Za-z/ -]+)\.(?: [^:]*)?")
_FOLDER = re.compile(r"(.*) (?:is|names) a folder, not a file\.")


def translate(operation: FileOperation, error: CaissonError) -> Exception:
    if error.reason not in _OF_FILES:
        return error
    if found := _FOLDER.fullmatch(error.message):
        path, cause = found[1], _IS_FOLDER
    elif found := _SYSTEM_ERROR.fullmatch(error.message):
        path, cause = found[1], found[2].lower()
    else:
        return error
    code, words = _WORDS[operation].get(cause) or _WORDS[operation][_OTHER]
    message = words.format(path, cause)
    return E2bError(code, message) if isinstance(code, int) else ConnectError(code, message)


@contextmanager
def as_envd(operation: FileOperation) -> Iterator[None]:
    try:
        yield
    except CaissonError as error:
        raise translate(operation, error) from None
