"""Options that several commands share. Each is named after the SDK argument that it becomes."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from caisson._model import units
from caisson.errors import InvalidArgumentError

F = TypeVar("F", bound=Callable[..., Any])


class _Quantity(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, name: str, parse: Callable[[Any], float]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except InvalidArgumentError as error:
            self.fail(str(error), param, ctx)


SIZE = _Quantity("size", units.mebibytes)
DURATION = _Quantity("duration", units.seconds)


def _variables(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> dict[str, str]:
    variables = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not name or not (equals or name in os.environ):
            raise click.BadParameter(f"write NAME=VALUE, or a NAME that is set here, not {name!r}")
        variables[name] = value if equals else os.environ[name]
    return variables


def _labels(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> dict[str, str]:
    if wrong := [item for item in items if "=" not in item]:
        raise click.BadParameter(f"write KEY=VALUE, not {wrong[0]!r}")
    return dict(item.split("=", 1) for item in items)


def _listed(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> list[str]:
    return [part.strip() for item in items for part in item.split(",") if part.strip()]


def _volumes(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> dict[str, str]:
    volumes = {}
    for item in items:
        name, _colon, rest = item.partition(":")
        path, _colon, access = rest.partition(":")
        if not name or not path.startswith("/") or access not in ("", "ro", "rw"):
            raise click.BadParameter(f"write NAME:/PATH or NAME:/PATH:ro, not {item!r}")
        if path in volumes:
            raise click.BadParameter(f"two volumes cannot both be at {path!r}")
        volumes[path] = f"{name}:{access}"
    return volumes


def _scope(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    return None if text is None else named_scope(text)


def named_scope(text: str) -> str:
    """An unset shell variable must not stand for the root."""
    if not text.strip():
        raise click.BadParameter("it is empty; write / for the root scope", param_hint="SCOPE")
    return text


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _many(*names: str, metavar: str, parse: Callable[..., object], help: str) -> Callable[[F], F]:
    return click.option(*names, metavar=metavar, multiple=True, callback=parse, help=help)


def labels(help: str) -> Callable[[F], F]:
    return _many("-l", "--label", "labels", metavar="KEY=VALUE", parse=_labels, help=help)


env = _many(
    "-e",
    "--env",
    metavar="NAME[=VALUE]",
    parse=_variables,
    help="Set a variable; NAME alone copies it from here.",
)
build_args = _many(
    "--build-arg",
    "build_args",
    metavar="NAME[=VALUE]",
    parse=_variables,
    help="Set a Dockerfile's ARG; NAME alone copies it from here.",
)
shape = _together(
    click.option("--cpus", type=click.IntRange(min=1), metavar="N", help="Number of CPUs."),
    click.option("-m", "--memory", type=SIZE, help="Memory, such as 512M or 2G."),
    click.option("--disk", type=SIZE, help="Size of the writable disk."),
)
network = _together(
    _many(
        "--allow",
        metavar="HOST",
        parse=_listed,
        help="Allow a host, a profile (pypi, npm@7d) or git:HOST/OWNER/NAME[?push=BRANCH].",
    ),
    _many("--deny", metavar="HOST", parse=_listed, help="Deny a host. Deny wins."),
    click.option("--policy", metavar="FILE", help="Read allow and deny rules from a file."),
)
recordings = _together(
    click.option("--record", metavar="NAME", help="Store what is fetched in this recording."),
    click.option("--replay", metavar="NAME", help="Answer from this recording, not the hosts."),
)
timers = _together(
    click.option("--idle-pause", type=DURATION, help="Pause when idle this long, or `off`."),
    click.option("--idle-suspend", type=DURATION, help="Suspend when idle this long (6h)."),
    click.option("--lifetime", type=DURATION, help="Delete this long from now, or `off`."),
    click.option(
        "--checkpoint-every", type=DURATION, help="Save it this often, for after a crash (10m)."
    ),
)
cold = click.option(
    "--cold", is_flag=True, help="Boot from the stored disk alone: files stay, processes end."
)
wait = click.option(
    "--wait", type=DURATION, help="Wait this long for room or for a quota (1m), or `off`."
)
scope = click.option(
    "--scope", metavar="SCOPE", callback=_scope, help="A scope below the key's own."
)
creation = _together(
    click.option("--template", metavar="NAME", help="A template (base), or a snapshot."),
    cold,
    shape,
    click.option(
        "--reserve-memory",
        is_flag=True,
        help="Keep all of its memory free, so that no neighbour can stop it.",
    ),
    env,
    network,
    recordings,
    _many("--secret", "secrets", metavar="NAME", parse=_listed, help="Grant a secret."),
    _many(
        "-v",
        "--volume",
        "volumes",
        metavar="NAME:/PATH[:ro]",
        parse=_volumes,
        help="Attach a volume.",
    ),
    labels("Label the sandbox."),
    timers,
    click.option("--public", is_flag=True, help="Let anyone reach its ports, with no token."),
    scope,
    wait,
)
identity = _together(
    click.option("-w", "--cwd", metavar="PATH", help="Start in this folder."),
    click.option("-u", "--user", metavar="NAME", help="Run as this user (user)."),
)
execution = _together(
    identity,
    click.option("--timeout", type=DURATION, help="Kill the command after this long."),
    click.option("-t", "--tty", is_flag=True, help="Run it on a terminal."),
    click.option("-n", "--no-stdin", is_flag=True, help="Give it an empty stdin."),
)
