"""Starts a command with posix_spawn, which borrows the agent's memory rather than copy it.

posix_spawn cannot set a user or a folder, so the calling thread takes them on for the moment, and
the child inherits them. The pipes and the terminal are then the user's too, as /dev/stdout needs.
"""

import errno
import fcntl
import os
import signal
import struct
import termios
from contextlib import ExitStack
from typing import Any, NamedTuple

from caisson_guest.model import arguments, errors
from caisson_guest.model.errors import AgentError
from caisson_guest.services.processes import groups, login
from caisson_guest.system import accounts
from caisson_guest.system.accounts import Account
from caisson_guest.trust import variables
from caisson_proto.api.v1 import process_pb2

_BASH = "/bin/bash"
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Python ignores these, and what is ignored stays so across exec.
_IGNORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)
# The Linux value, which Python's termios lacks. It makes erasing remove a whole character.
_IUTF8 = 0o40000


class Child(NamedTuple):
    """Each descriptor is the agent's own end, does not block, and is closed separately."""

    pid: int
    # The process group that it was started in.
    group: int
    cwd: str
    stdin: int | None
    stdout: int
    stderr: int | None
    terminal: int | None


def spawn(command: process_pb2.Command, account: Account) -> Child:
    argv = list(command.argv)
    env = environment(command, account)
    if not argv or not argv[0]:
        raise AgentError(errors.INVALID_ARGUMENT, "The command names no program.")
    if argv[0] == _BASH:
        argv[0] = shell()
    argv = arguments.fitted(argv, env)
    # On a terminal it leads a session, as job control needs.
    on_terminal = command.HasField("terminal")
    with ExitStack() as always, ExitStack() as on_failure:
        group = 0 if on_terminal else always.enter_context(groups.new_group())
        place: dict[str, Any] = {"setsid": True} if on_terminal else {"setpgroup": group}
        always.enter_context(accounts.acting_as(account))
        cwd = _enter_folder(command.cwd, account)
        always.callback(os.chdir, "/")
        program = _find_program(argv[0], env["PATH"])
        try:
            connect = _connect_terminal if on_terminal else _connect_pipes
            actions, ends = connect(command, always, on_failure)
            pid = os.posix_spawn(
                program,
                argv,
                env,
                file_actions=actions,
                setsigmask=(),
                setsigdef=_IGNORED_SIGNALS,
                **place,
            )
        except ValueError as error:
            raise AgentError(errors.INVALID_ARGUMENT, f"Cannot run {argv[0]}: {error}.") from error
        except OSError as error:
            if error.errno == errno.ENOENT and os.path.exists(program):
                raise AgentError(
                    errors.FILE_NOT_FOUND,
                    f"Cannot run {argv[0]}: its interpreter is missing. Check its #! line, "
                    "which must not end in a carriage return.",
                ) from error
            raise errors.from_os_error(error, f"run {argv[0]}") from error
        on_failure.pop_all()
    return Child(pid, group or pid, cwd, *ends)


def shell() -> str:
    """Every SDK runs a command line with bash, which images such as Alpine lack."""
    return _BASH if os.path.exists(_BASH) else "/bin/sh"


def environment(command: process_pb2.Command, account: Account) -> dict[str, str]:
    env = {
        "PATH": f"{account.home}/.local/bin:{_SYSTEM_PATH}" if account.uid else _SYSTEM_PATH,
        "HOME": account.home,
        "USER": account.name,
        "LOGNAME": account.name,
        "SHELL": account.shell,
        "LANG": "C.UTF-8",
    }
    if command.HasField("terminal"):
        env["TERM"] = "xterm-256color"
    env.update(variables.merged(variables.installed(), command.env))
    return env | login.variables_for(env, command.env)


def resize(terminal: int, size: process_pb2.TerminalSize) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HH4x", size.rows, size.columns))


def _enter_folder(cwd: str, account: Account) -> str:
    folder = account.resolve(cwd)
    try:
        os.chdir(folder)
    except OSError as error:
        if cwd:
            raise errors.from_os_error(error, f"use {folder} as the working folder") from error
        # Accounts such as `nobody` have no home.
        return "/"
    return folder


def _find_program(name: str, search_path: str) -> str:
    if "/" in name:
        return name
    for folder in search_path.split(":"):
        candidate = f"{folder or '.'}/{name}"
        if "\0" not in candidate and os.access(candidate, os.X_OK) and os.path.isfile(candidate):
            return candidate
    hint = "To run a shell command line, pass it to `sh -c`." if " " in name else "Install it."
    raise AgentError(
        errors.FILE_NOT_FOUND, f"There is no program {name[:200]!r} on the sandbox's PATH. {hint}"
    )


_Wiring = tuple[list[tuple[Any, ...]], tuple[int | None, int, int | None, int | None]]


def _connect_pipes(
    command: process_pb2.Command, always: ExitStack, on_failure: ExitStack
) -> _Wiring:
    actions: list[tuple[Any, ...]] = []

    def pipe(number: int) -> int:
        reading, writing = os.pipe()
        theirs, ours = (writing, reading) if number else (reading, writing)
        always.callback(os.close, theirs)
        on_failure.callback(os.close, ours)
        os.set_blocking(ours, False)
        actions.append((os.POSIX_SPAWN_DUP2, theirs, number))
        return ours

    if command.open_stdin:
        stdin = pipe(0)
    else:
        stdin = None
        actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
    return actions, (stdin, pipe(1), pipe(2), None)


def _connect_terminal(
    command: process_pb2.Command, always: ExitStack, on_failure: ExitStack
) -> _Wiring:
    def ours(descriptor: int) -> int:
        on_failure.callback(os.close, descriptor)
        return descriptor

    terminal, theirs = os.openpty()
    always.callback(os.close, theirs)
    os.set_blocking(ours(terminal), False)
    resize(terminal, command.terminal)
    modes = termios.tcgetattr(theirs)
    modes[0] |= _IUTF8
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    actions: list[tuple[Any, ...]] = [
        # The first terminal that a new session opens becomes its controlling terminal.
        (os.POSIX_SPAWN_OPEN, 0, os.ttyname(theirs), os.O_RDWR, 0),
        (os.POSIX_SPAWN_DUP2, 0, 1),
        (os.POSIX_SPAWN_DUP2, 0, 2),
    ]
    return actions, (ours(os.dup(terminal)), ours(os.dup(terminal)), None, terminal)
