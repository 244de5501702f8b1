"""What a command line of runc asks for."""

from collections.abc import Sequence
from typing import NamedTuple

# runc's options that take a value: the global ones, and those of create, run and exec.
_WITH_VALUE = {
    *("criu", "log", "log-format", "root", "rootless"),
    *("b", "bundle", "console-socket", "pid-file", "pidfd-socket", "preserve-fds"),
    *("additional-gids", "apparmor", "c", "cap", "cgroup", "cwd", "e", "env", "g"),
    *("p", "process", "process-label", "u", "user"),
}
_LONG_NAMES = {"b": "bundle", "d": "detach", "p": "process"}


class Invocation(NamedTuple):
    command: str
    container: str
    bundle: str
    # The file that describes the process, for exec.
    process: str
    # Whether runc returns only once the container has ended.
    waits: bool


def parse(arguments: Sequence[str]) -> Invocation:
    options: dict[str, str] = {}
    operands: list[str] = []
    words = iter(arguments)
    for word in words:
        if word.startswith("-"):
            name, equals, value = word.lstrip("-").partition("=")
            if not equals:
                value = next(words, "") if name in _WITH_VALUE else "true"
            options[_LONG_NAMES.get(name, name)] = value
        else:
            operands.append(word)
            # What follows the container's id is the command of an exec.
            if operands[0] == "exec" and len(operands) == 2:
                break
    command, container, *_ = *operands, "", ""
    waits = command == "run" and options.get("detach", "false") == "false"
    # It names a file here, and runc refuses such an id anyway.
    container = "" if "/" in container else container
    return Invocation(
        command, container, options.get("bundle", "."), options.get("process", ""), waits
    )
