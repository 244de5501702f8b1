"""Runs the programs of a build, so that no process or mount of theirs can outlive the vmm."""

import asyncio
import os
import shutil
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from caisson_vmm.model.errors import BuildError

Progress = Callable[[str], None]

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The kernel kills `unshare` when we die, and its child with it. That child is the first process of
# a pid namespace, so the rest follow, and their mounts go with their mount namespace.
_CONFINE = (
    *("setpriv", "--pdeathsig", "KILL"),
    *("unshare", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"),
)
_DEBIAN_PACKAGES = {
    "apt-cache": "apt",
    "apt-get": "apt",
    "chroot": "coreutils",
    "dpkg-deb": "dpkg",
    "mke2fs": "e2fsprogs",
    "resize2fs": "e2fsprogs",
}
_LINES_IN_ERROR = 8


def locate(program: str) -> str:
    if path := shutil.which(program, path=_PATH):
        return path
    package = _DEBIAN_PACKAGES.get(program, program)
    raise BuildError(f"{program} is missing. Install it with `apt-get install {package}`.")


async def run(
    program: str | Path,
    *arguments: str | Path,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    on_line: Progress | None = None,
) -> None:
    """Runs a program with nothing of our environment but `env`. A failure quotes its last lines."""
    process = await asyncio.create_subprocess_exec(
        *_CONFINE,
        locate(os.fspath(program)),
        *arguments,
        cwd=cwd,
        env={"PATH": _PATH, "LC_ALL": "C.UTF-8", **(env or {})},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    assert process.stdout
    last: deque[str] = deque(maxlen=_LINES_IN_ERROR)
    try:
        async for raw in process.stdout:
            if line := raw.decode(errors="replace").strip():
                last.append(line[:200])
                if on_line:
                    on_line(line)
    except BaseException:
        with suppress(ProcessLookupError):
            process.kill()
        # The pipe closes when the last process of the namespace has gone.
        await process.communicate()
        raise
    if status := await process.wait():
        raise BuildError("\n".join([f"{Path(program).name} ended with status {status}:", *last]))
