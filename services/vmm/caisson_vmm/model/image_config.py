"""An image's configuration, as what a template's sandboxes get. All that it says is hostile."""

import posixpath
from collections.abc import Mapping

from pydantic import BaseModel, Field

from caisson_proto.api.v1.build_pb2 import Dockerfile
from caisson_proto.api.v1.process_pb2 import Command
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Startup
from caisson_vmm.model.build_plan import DEFAULT_PATH, StepContext
from caisson_vmm.model.dockerfile import has_instruction
from caisson_vmm.model.errors import BuildError

# Marks a template as an image, and so each stage that comes of it.
_TEMPLATE_LABEL = "dev.caisson.template"


class Defaults(BaseModel):
    env: list[str] | None = Field(None, alias="Env")
    user: str | None = Field(None, alias="User", max_length=256)
    workdir: str | None = Field(None, alias="WorkingDir", max_length=4096)

    def context(self) -> StepContext:
        pairs = (entry.partition("=") for entry in self.env or ())
        env = {name: value for name, equals, value in pairs if name and equals}
        return StepContext(env, self.user or "root", posixpath.join("/", self.workdir or ""))


class _Healthcheck(BaseModel):
    test: list[str] | None = Field(None, alias="Test")


class ImageConfig(Defaults):
    entrypoint: list[str] | None = Field(None, alias="Entrypoint")
    command: list[str] | None = Field(None, alias="Cmd")
    shell: list[str] | None = Field(None, alias="Shell")
    healthcheck: _Healthcheck | None = Field(None, alias="Healthcheck")
    labels: dict[str, str] | None = Field(None, alias="Labels")

    def check(self) -> list[str]:
        match self.healthcheck and self.healthcheck.test:
            case ["CMD", *argv]:
                return argv
            case ["CMD-SHELL", *words]:
                return [*(self.shell or ["/bin/sh", "-c"]), *words]
        return []


def config_of(name: str, template: MachineSpec) -> dict[str, object]:
    return {
        "Env": [f"{key}={value}" for key, value in sorted(template.env.items())],
        "User": template.user,
        "WorkingDir": template.workdir,
        "Labels": {_TEMPLATE_LABEL: name},
    }


def spec_of_result(
    config: ImageConfig, dockerfile: Dockerfile, templates: Mapping[str, MachineSpec]
) -> MachineSpec:
    """`templates` are those that the Dockerfile used, by the names given to `config_of`."""
    context = config.context()
    spec = MachineSpec(env=context.env, user=context.user, workdir=context.workdir)
    start = [*(config.entrypoint or ()), *(config.command or ())]
    startup = Startup()
    if (parent := templates.get((config.labels or {}).get(_TEMPLATE_LABEL, ""))) is not None:
        # BuildKit fills in what a template leaves to the sandbox.
        spec.user = config.user or ""
        if not parent.workdir and spec.workdir == "/":
            spec.workdir = ""
        if "PATH" not in parent.env and spec.env.get("PATH") == DEFAULT_PATH:
            del spec.env["PATH"]
        if not start and not dockerfile.ignore_command:
            startup.CopyFrom(parent.startup)

    def command(argv: list[str]) -> Command:
        if any("\0" in word for word in argv):
            raise BuildError("The start command or the health check holds a NUL character.")
        return Command(argv=argv, user=spec.user, cwd=spec.workdir)

    if start and not dockerfile.ignore_command:
        startup.start.CopyFrom(command(start))
    if dockerfile.ignore_healthcheck or config.healthcheck == _Healthcheck(Test=["NONE"]):
        startup.ClearField("ready")
    elif (check := config.check()) and _check_fits(dockerfile):
        startup.ready.CopyFrom(command(check))
    if startup.ByteSize():
        spec.startup.CopyFrom(startup)
    return spec


def _check_fits(dockerfile: Dockerfile) -> bool:
    """A base image's check is for its own command. Docker too builds what would never pass it."""
    text = dockerfile.content.decode(errors="replace")
    own_command = dockerfile.ignore_command or has_instruction(text, "CMD", "ENTRYPOINT")
    return has_instruction(text, "HEALTHCHECK") or not own_command
