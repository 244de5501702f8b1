"""Builds a Dockerfile with BuildKit, and writes the result on the new template's disk."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from . import STATE, StepError, dockerd, host, overlay, relay
from .progress import Progress
from .template_images import TemplateImages

_BUILDX = "/usr/libexec/docker/cli-plugins/docker-buildx"
_OUTLINE = "--print=outline"
# In the error of a layer's pull, which names no image.
_PULL = "failed to copy"
_WORK = Path(STATE, "work")
_CONTEXT = _WORK / "context"
_DOCKERFILE = _WORK / "dockerfile/Dockerfile"
_POLICY = _WORK / "policy.json"
_IMAGE_ID = _WORK / "image"
# The wrapper of runc adds these to each step, where they are no part of its cache key.
_STEP_VARIABLES = Path("/run/caisson/container-env.json")


class _BuildFailedError(StepError):
    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


def _not_octal(mode: str, text: str) -> _BuildFailedError:
    flag = f"--chmod={mode[:100]}"
    lines = (n for n, line in enumerate(text.split("\n"), 1) if flag in line.partition("#")[0])
    why = f"{flag} is not supported. Write the mode in octal, as in --chmod=755, or RUN chmod."
    return _BuildFailedError(why, next(lines, 0))


def _write_inputs(job: dict[str, Any]) -> None:
    for folder in (_CONTEXT, _DOCKERFILE.parent):
        folder.mkdir(parents=True)
    _DOCKERFILE.write_bytes(os.fsencode(job["text"]))
    if (rules := job["ignore_rules"]) is not None:
        _DOCKERFILE.with_suffix(".dockerignore").write_bytes(os.fsencode(rules) + b"\n")
    _STEP_VARIABLES.write_text(json.dumps({name: os.environ[name] for name in job["secrets"]}))
    unpack = ["tar", "--extract", "--ignore-zeros", "--no-same-owner", "--same-permissions"]
    with (
        host.answer("context") as (_, body),
        subprocess.Popen(unpack, cwd=_CONTEXT, stdin=PIPE, stdout=sys.stderr) as tar,
        suppress(BrokenPipeError),
    ):
        assert tar.stdin
        tar.stdin.writelines(body)
        tar.stdin.close()
    if tar.returncode:
        raise StepError("The Dockerfile's folder could not be unpacked. See the log.")
    # An upload has no times, and BuildKit would take a file of the same size for the one it has.
    touch = ("touch", "--no-dereference", f"--date=@{time.time():.6f}")
    subprocess.run(["find", _CONTEXT, "-exec", *touch, "{}", "+"], stdin=DEVNULL)


class _Builder:
    def __init__(self, job: dict[str, Any], daemon: dockerd.Dockerd, disks: TemplateImages) -> None:
        self._job = job
        self._daemon = daemon
        self._relay = relay.Relay(disks, job["base"])
        _POLICY.write_text(json.dumps(self._relay.source_policy()))

    def build(self) -> dict[str, object]:
        frontend = self._name_images()
        host.call("seal")
        progress = self._buildx(frontend, f"--iidfile={_IMAGE_ID}", logged=True)
        image = self._daemon.image(_IMAGE_ID.read_text())
        if image.platform != "linux/amd64":
            raise StepError(f"The result is for {image.platform}. Build it for linux/amd64.")
        print("Writing the disk", file=sys.stderr)
        overlay.flatten(image.folders)
        return {"config": image.config, "remote": progress.remote}

    def _name_images(self) -> str:
        """Has the Dockerfile read, without running a step. Gives the frontend that accepts it."""
        blamed, why = "", ""
        for frontend in self._job["frontends"]:
            try:
                self._buildx(frontend, _OUTLINE)
                return str(frontend)
            except _BuildFailedError as error:
                refused = self._relay.refusals
                absent = any(name.removeprefix("docker.io/") in frontend for name in refused)
                if why and absent:
                    why += f"\nIf that is newer syntax, it needs {frontend}. {error}"
                else:
                    blamed, why = frontend, str(error)
                # The next may do only if this one is not to be had, or is too old.
                if not absent and (frontend or refused):
                    break
        raise _BuildFailedError(why, self._line_of_failure(blamed))

    def _line_of_failure(self, frontend: str) -> int:
        """An outline's error has no line. A build fails in the same place, and has one."""
        host.call("seal")
        try:
            self._buildx(frontend, "--output=type=cacheonly")
        except _BuildFailedError as error:
            return error.line
        return 0

    def _buildx(
        self, frontend: str, option: str, logged: bool = False, retries: int = 3
    ) -> Progress:
        job = self._job
        arguments = job["arguments"] | ({"BUILDKIT_SYNTAX": frontend} if frontend else {})
        ids = {spelling: name for name in job["secrets"] for spelling in (name.lower(), name)}
        argv = [
            *(_BUILDX, "build", "--progress=plain", "--network=host", "--allow=network.host"),
            *(f"--file={_DOCKERFILE}", f"--target={job['target']}", option),
            *(f"--build-arg={name}={value}" for name, value in arguments.items()),
            *(f"--secret=id={spelling},env={name}" for spelling, name in ids.items()),
            str(_CONTEXT),
        ]
        env = os.environ | {
            "DOCKER_HOST": f"unix://{dockerd.SOCKET}",
            "BUILDX_EXPERIMENTAL": str(int(option == _OUTLINE)),
            "BUILDX_GIT_INFO": "0",
            "EXPERIMENTAL_BUILDKIT_SOURCE_POLICY": str(_POLICY),
        }
        progress, refusals = Progress(job["arguments"]), self._relay.refusals
        refusals.clear()
        with subprocess.Popen(argv, env=env, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE) as buildx:
            assert buildx.stderr
            for raw in buildx.stderr:
                line = progress.read(relay.with_real_names(raw.decode(errors="replace").rstrip()))
                if logged:
                    print(line, file=sys.stderr)
                if mode := progress.symbolic_mode:
                    buildx.kill()
                    raise _not_octal(mode, job["text"])
        if buildx.returncode and progress.lost_frontend and retries:
            return self._buildx(frontend, option, logged, retries - 1)
        if buildx.returncode:
            error = progress.failure()
            refused = (why for name, why in refusals.items() if name in error or _PULL in error)
            raise _BuildFailedError(next(refused, error), progress.line)
        return progress


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    overlay.keep_layers_whole()
    daemon = dockerd.Dockerd(job["keep_bytes"])
    disks = TemplateImages(daemon)
    try:
        _write_inputs(job)
        daemon.wait_ready()
        outcome = _Builder(job, daemon, disks).build()
    except (StepError, OSError) as error:
        outcome = {"error": str(error), "line": getattr(error, "line", 0)}
    # BuildKit's cache holds the layers that it needs.
    with suppress(StepError, OSError):
        daemon.call("POST", "/images/prune")
    clean = daemon.stop()
    disks.close()
    shutil.rmtree(_WORK, ignore_errors=True)
    host.tell("end", clean=clean, **outcome)


main()
