"""A build as E2B's SDKs describe it, turned into a recipe. No I/O."""

import itertools
import re
from typing import Any, Literal

from caisson_api.frontends.e2b.errors import E2bError, unsupported
from caisson_api.frontends.e2b.routes import Fields
from caisson_api.frontends.e2b.templates import packages
from caisson_proto.api.v1 import build_pb2 as pb

_DEFAULT_IMAGE = "e2bdev/base"
_GLOB = re.compile(r"[*?\[{]")
# E2B's steps are written for bash, which not every image has. The second `-c` is only `$0`.
_SHELL = ("/bin/sh", "-c", 'exec "$(command -v bash || echo /bin/sh)" -c "$1"', "-c")
# What E2B does to any image. Its steps then start at home, whatever the image says.
_PROVISION = (
    *packages.STEPS,
    pb.BuildStep(label="base", user=pb.UserStep(name="user", create=True)),
    pb.BuildStep(label="base", workdir=""),
)


class Step(Fields):
    type: Literal["COPY", "ENV", "RUN", "USER", "WORKDIR"]
    args: tuple[str, ...] = ()
    filesHash: str = ""
    force: bool | None = None
    # The SDK has acted on it already.
    forceUpload: bool | None = None


class Start(Fields):
    fromImage: str = ""
    fromTemplate: str = ""
    fromImageRegistry: dict[str, Any] | None = None
    force: bool = False
    steps: tuple[Step, ...] = ()
    startCmd: str = ""
    readyCmd: str = ""


def recipe_of(asked: Start, provisioned: bool) -> pb.Recipe:
    steps = [_step(step, number) for number, step in enumerate(asked.steps, 1)]
    recipe = pb.Recipe(
        steps=[*(() if provisioned else _PROVISION), *steps],
        login=_login(asked.fromImageRegistry),
        start_command=asked.startCmd,
        ready_command=asked.readyCmd,
        no_cache=asked.force,
    )
    if asked.fromTemplate:
        recipe.template = asked.fromTemplate
    else:
        recipe.image = asked.fromImage or _DEFAULT_IMAGE
    return recipe


def _login(registry: dict[str, Any] | None) -> pb.RegistryLogin | None:
    match registry:
        case None:
            return None
        case {"type": "registry", "username": str(username), "password": str(password)}:
            return pb.RegistryLogin(username=username, password=password)
        case {"type": "gcp", "serviceAccountJson": str(account)}:
            return pb.RegistryLogin(username="_json_key", password=account)
        case {"type": "aws"}:
            raise unsupported(
                "AWS keys for a registry",
                "Give the user AWS, and the password from `aws ecr get-login-password`.",
            )
    raise E2bError(400, "fromImageRegistry: give a type, a username and a password.")


def _step(step: Step, number: int) -> pb.BuildStep:
    made = pb.BuildStep(label=str(number), no_cache=bool(step.force))
    match step.type, step.args:
        case "RUN", [command, *user] if len(user) <= 1:
            made.run.CopyFrom(pb.RunStep(argv=[*_SHELL, command], user="".join(user)))
        case "COPY", [source, destination, *rest] if len(rest) <= 2:
            made.copy.CopyFrom(_copy(step.filesHash, source, destination, *rest))
        case "ENV", words if words and len(words) % 2 == 0:
            # E2B expands a value in double quotes, where a backslash before a letter stays.
            values = (re.sub(r"\\(?!\$)", r"\\\\", word) for word in words[1::2])
            made.env.variables.update(zip(words[::2], values, strict=True))
        case "WORKDIR", [path]:
            made.workdir = path
        case "USER", [name]:
            made.user.CopyFrom(pb.UserStep(name=name, create=True))
        case _:
            raise E2bError(400, f"Step {number} has the wrong number of arguments for {step.type}.")
    return made


def _copy(upload: str, source: str, target: str, owner: str = "", mode: str = "") -> pb.CopyStep:
    """The upload holds only what matched, so a pattern stands for the folder that it starts in."""
    folders = itertools.takewhile(lambda part: not _GLOB.search(part), source.split("/"))
    copy = pb.CopyStep(upload=upload, source="/".join(folders), destination=target, owner=owner)
    if mode:
        if not re.fullmatch("0?[0-7]{1,4}", mode):
            raise E2bError(400, "The mode of a COPY step is octal, such as 0755.")
        copy.mode = int(mode, 8)
    return copy
