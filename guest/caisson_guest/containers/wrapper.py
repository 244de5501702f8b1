"""Prepares what runc is asked to start, and then runs runc."""

import json
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from caisson_guest.containers import ENDED, MORE_VARIABLES, PROGRAM, RUNC
from caisson_guest.containers.invocation import Invocation, parse
from caisson_guest.trust import variables

# On the disk, as a container's files are, so that both outlast a crash.
_JOURNALS = "/var/lib/caisson/containers"
_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGWINCH)
# Python ignores these, and what is ignored stays so across exec.
_IGNORED = (signal.SIGPIPE, signal.SIGXFSZ)


def main() -> NoReturn:
    argv = [RUNC, *sys.argv[1:]]
    asked = parse(argv[1:])
    if asked.command == ENDED:
        # A hook that fails would keep the container from being deleted.
        with suppress(OSError):
            _end(asked)
        sys.exit()
    if asked.container and os.geteuid() == 0:
        try:
            if asked.command in ("create", "run"):
                _prepare_container(asked)
            elif asked.command == "exec" and asked.process:
                _prepare_process(asked)
        except (OSError, ValueError, LookupError, TypeError) as error:
            print(f"caisson: This container will not trust the gateway: {error}", file=sys.stderr)
            if asked.command != "exec":
                with suppress(OSError):
                    _end(asked)
        if asked.waits:
            _run_step(asked, argv)
    for number in _IGNORED:
        signal.signal(number, signal.SIG_DFL)
    os.execv(RUNC, argv)


def _prepare_container(asked: Invocation) -> None:
    # Imported late, since a health check is an exec every few seconds, and needs none of it.
    from caisson_guest.containers import root_files

    os.makedirs(_JOURNALS, 0o700, exist_ok=True)
    _end(asked)
    with _editing(os.path.join(asked.bundle, "config.json")) as config:
        root = os.path.realpath(os.path.join(asked.bundle, config["root"]["path"]))
        process = config["process"]
        command = " ".join(process["args"])
        gateway = root_files.lend(root, _env_of(process), command, _journal(asked), asked.waits)
        with open(_variables_file(asked), "w") as file:
            json.dump(gateway, file)
        _add_variables(process, gateway)
        if not asked.waits:
            hooks = config["hooks"] = config.get("hooks") or {}
            others = [hook for hook in hooks.get("poststop") or () if hook["path"] != PROGRAM]
            hooks["poststop"] = [
                {"path": PROGRAM, "args": ["runc", ENDED, asked.container]},
                *others,
            ]


def _prepare_process(asked: Invocation) -> None:
    """Docker describes it from its own record of the container, which lacks the variables."""
    with suppress(FileNotFoundError), open(_variables_file(asked)) as file:
        gateway = json.load(file)
        with _editing(asked.process) as process:
            _add_variables(process, gateway)


def _run_step(asked: Invocation, argv: list[str]) -> NoReturn:
    """BuildKit takes the step's files as soon as runc returns, which may be before any hook."""
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited := {*_FORWARDED, signal.SIGCHLD})
    child = os.posix_spawn(RUNC, argv, os.environ, setsigmask=(), setsigdef=_IGNORED)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if (number := signal.sigwait(awaited)) != signal.SIGCHLD:
            os.kill(child, number)
    try:
        _end(asked)
    except OSError as error:
        sys.exit(f"caisson: Cannot take the gateway's root out of this step's files: {error}")
    code = os.waitstatus_to_exitcode(ended[1])
    sys.exit(code if code >= 0 else 128 - code)


def _end(asked: Invocation) -> None:
    from caisson_guest.containers import root_files

    with suppress(FileNotFoundError):
        os.unlink(_variables_file(asked))
    root_files.take_back(_journal(asked))


def _add_variables(process: dict[str, Any], gateway: Mapping[str, str]) -> None:
    more = {}
    with suppress(FileNotFoundError), open(MORE_VARIABLES) as file:
        more = json.load(file)
    merged = variables.merged(gateway, {**more, **_env_of(process)})
    process["env"] = [f"{name}={value}" for name, value in merged.items()]


def _env_of(process: dict[str, Any]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in process.get("env") or ())
    return {name: value for name, equals, value in pairs if equals}


@contextmanager
def _editing(path: str) -> Iterator[Any]:
    with open(path) as file:
        document = json.load(file)
    yield document
    with open(path, "w") as file:
        file.write(json.dumps(document))


def _journal(asked: Invocation) -> str:
    return f"{_JOURNALS}/{asked.container}.journal"


def _variables_file(asked: Invocation) -> str:
    return f"{_JOURNALS}/{asked.container}.json"
