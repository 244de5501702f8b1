"""Turns a recipe's steps into jobs for the sandbox, without I/O."""

import posixpath
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from caisson_lib.model.environment import MAX_VARIABLE_BYTES
from caisson_proto.api.v1.build_pb2 import BuildStep, Recipe
from caisson_proto.api.v1.process_pb2 import Command
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Startup
from caisson_vmm.model.errors import BuildError
from caisson_vmm.model.variables import ExpansionError, expand

MAX_ENVIRONMENT_BYTES = 256 << 10
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class StepContext:
    """What a step inherits. With no user, steps run as root, and sandboxes' commands as `user`."""

    env: Mapping[str, str] = field(default_factory=dict)
    user: str = ""
    workdir: str = ""
    arguments: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        texts = [self.user, self.workdir]
        texts += [text for both in (self.env, self.arguments) for p in both.items() for text in p]
        if sum(len(text.encode()) + 1 for text in texts) > MAX_ENVIRONMENT_BYTES:
            raise BuildError(f"The variables are over {MAX_ENVIRONMENT_BYTES >> 10} KiB in all.")
        for name, value in self.variables.items():
            if (size := len(f"{name}={value}".encode())) > MAX_VARIABLE_BYTES:
                raise BuildError(
                    f"The variable {name[:100]} has {size} bytes, and Linux allows "
                    f"{MAX_VARIABLE_BYTES}. Put it in a file."
                )
        if any("\0" in text for text in texts):
            raise BuildError("A variable, user or folder holds a NUL character.")

    @property
    def variables(self) -> dict[str, str]:
        return {**self.arguments, **self.env}

    def expand(self, text: str) -> str:
        try:
            return expand(text, {"PATH": DEFAULT_PATH} | self.variables)
        except ExpansionError as error:
            raise BuildError(str(error)) from None

    def locate(self, text: str) -> str:
        """An absolute path, or one from `~user`, whose home only the image knows."""
        start = self.workdir or (f"~{self.user}" if self.user else "/")
        return posixpath.join(start, self.expand(text))


class PlannedStep(NamedTuple):
    after: StepContext
    # For the log. It shows no variable's value, as people pass tokens that way.
    title: str
    # What the tools do. With the disk and the upload, it is all that the result depends on.
    job: Mapping[str, object] | None = None


def plan_step(step: BuildStep, context: StepContext) -> PlannedStep:
    job: dict[str, object]
    match step.WhichOneof("action"):
        case "run":
            argv = list(step.run.argv)
            job = {"argv": argv, "env": context.variables, "workdir": context.workdir}
            shown = argv[-1] if argv[-2:-1] == ["-c"] else shlex.join(argv)
            user = step.run.user or context.user
            return PlannedStep(context, f"RUN {shown}", {"action": "run", "user": user, **job})
        case "copy":
            return _copy(step, context)
        case "env":
            values = {name: context.expand(text) for name, text in step.env.variables.items()}
            names = " ".join(sorted(values))
            if step.env.build_only:
                arguments = {**context.arguments, **values}
                return PlannedStep(replace(context, arguments=arguments), f"ARG {names}")
            return PlannedStep(replace(context, env={**context.env, **values}), f"ENV {names}")
        case "user":
            if not (user := context.expand(step.user.name)):
                raise BuildError(f"The user {step.user.name!r} is empty once expanded.")
            job = {"action": "user", "user": user, "create": step.user.create}
            return PlannedStep(replace(context, user=user), f"USER {user}", job)
        case _:
            return _workdir(step.workdir, context)


def _copy(step: BuildStep, context: StepContext) -> PlannedStep:
    copy = step.copy
    job = {
        "action": "copy",
        "source": copy.source,
        "destination": context.locate(copy.destination),
        "owner": context.expand(copy.owner) or context.user,
        "mode": copy.mode if copy.HasField("mode") else None,
    }
    return PlannedStep(context, f"COPY {copy.source or 'files'} to {job['destination']}", job)


def _workdir(text: str, context: StepContext) -> PlannedStep:
    if not text:
        return PlannedStep(replace(context, workdir=""), "WORKDIR ~")
    # As in Docker, a first relative folder is taken from the root.
    path = posixpath.normpath(posixpath.join(context.workdir or "/", context.expand(text)))
    job = {"action": "workdir", "path": path, "user": context.user}
    return PlannedStep(replace(context, workdir=path), f"WORKDIR {path}", job)


def spec_of(context: StepContext, recipe: Recipe, inherited: Startup) -> MachineSpec:
    """What sandboxes get from the template, besides its disk."""
    user = context.user

    def command(text: str) -> Command:
        # E2B's commands are written for bash, which not every image has.
        shell = 'exec "$(command -v bash || echo /bin/sh)" -c "$0"'
        return Command(argv=["/bin/sh", "-c", shell, text], user=user, cwd=context.workdir)

    spec = MachineSpec(env=context.env, user=user, workdir=context.workdir)
    # Another template's check is for its own start command.
    if inherited.ByteSize() and (not recipe.start_command or recipe.HasField("dockerfile")):
        spec.startup.CopyFrom(inherited)
    if recipe.start_command:
        spec.startup.start.CopyFrom(command(recipe.start_command))
    if recipe.ready_command:
        spec.startup.ready.CopyFrom(command(recipe.ready_command))
    return spec
