"""Fits a command to the limits of execve(2). No I/O."""

import re
from collections.abc import Mapping, Sequence

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError

# MAX_ARG_STRLEN, which counts a string's closing NUL.
MAX_STRING_BYTES = 128 * 1024 - 1
# A quarter of the stack's limit, less room for the program's path and its interpreter's.
MAX_TOTAL_BYTES = 2040 * 1024
# Each string's NUL, and the pointer to it.
_OVERHEAD = 9
# A character takes up to four bytes.
_PIECE_CHARACTERS = MAX_STRING_BYTES // 4
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_INSTEAD = "Pass large input on stdin or in a file."


def fitted(argv: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """The arguments to start it with. Raises if the kernel would refuse them."""
    argv = list(argv)
    if (at := script_index(argv)) and len(argv[at].encode()) > MAX_STRING_BYTES:
        argv[at:] = _in_pieces(argv[at], argv[at + 1 :] or argv[:1])
    for_arguments = sum(_counted(word, f"Argument {n}") for n, word in enumerate(argv))
    for_variables = sum(
        _counted(f"{name}={value}", f"The variable {name[:100]}") for name, value in env.items()
    )
    if for_arguments + for_variables > MAX_TOTAL_BYTES:
        raise AgentError(
            errors.INVALID_ARGUMENT,
            f"The command takes {for_arguments} bytes and its variables {for_variables}, "
            f"and together they may take {MAX_TOTAL_BYTES}. {_INSTEAD}",
        )
    return argv


def script_index(argv: Sequence[str]) -> int | None:
    """Where the script is, if this is a shell with `-c`."""
    if argv[0].rpartition("/")[2] not in _SHELLS:
        return None
    has_script, at = False, 1
    while at < len(argv) and re.fullmatch(r"[-+][-a-zA-Z]+", option := argv[at]):
        at += 1
        if option == "--":
            break
        if not option.startswith("--"):
            has_script |= "c" in option
            at += option.lower().count("o")
    return at if has_script and at < len(argv) else None


def _in_pieces(script: str, parameters: Sequence[str]) -> list[str]:
    """The shell joins them again. No file or descriptor is used, and lines keep their numbers."""
    starts = range(0, len(script), _PIECE_CHARACTERS)
    pieces = [script[start : start + _PIECE_CHARACTERS] for start in starts]
    joined = "".join(f"${{{number + 1}}}" for number in range(len(pieces)))
    return [f'eval "shift {len(pieces)};{joined}"', parameters[0], *pieces, *parameters[1:]]


def _counted(text: str, title: str) -> int:
    if (size := len(text.encode())) > MAX_STRING_BYTES:
        raise AgentError(
            errors.INVALID_ARGUMENT,
            f"{title} has {size} bytes, and Linux allows {MAX_STRING_BYTES}. {_INSTEAD}",
        )
    return size + _OVERHEAD
