"""An installation of a benchmark's own, which may be given a limit on its memory."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from caisson import Client
from caisson_host.installation.client_file import ClientFile
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings
from caisson_vmm.host import delegation


@contextmanager
def _limited(limit_mib: int) -> Iterator[tuple[Path | None, dict[str, str]]]:
    """A new cgroup to start the services in, and the variables that put their VMs under it too."""
    if not limit_mib:
        yield None, {}
        return
    name = f"bench-{secrets.token_hex(4)}"
    if delegation.unified():
        top = delegation.ROOT / name
        delegation.enable_controllers(top.parent)
        own, limit, env = top / "services", top / "memory.max", {delegation.UNIT_VARIABLE: name}
    else:
        own = top = delegation.parent_cgroups()[0] / name
        limit, env = top / "memory.limit_in_bytes", {}
    own.mkdir(parents=True)
    try:
        limit.write_text(str(limit_mib << 20))
        yield own, env
    finally:
        for folder, _, _ in os.walk(top, topdown=False):
            os.rmdir(folder)


class PrivateInstallation:
    def __init__(
        self, home: Home, settings: Settings, env: Mapping[str, str] | None = None
    ) -> None:
        self.home = home
        own = {
            "HOME": home.path,
            "API_PORT": 0,
            "API_GRPC_PORT": 0,
            "SCHEDULER_POOL_SIZE": 0,
            "SCHEDULER_POOL_MAX_SIZE": 0,
            "VMM_CACHE_DIR": settings.image_cache,
            "VMM_DRIVER": settings.vmm.driver,
        }
        self._env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("CAISSON_", "AWS_"))},
            **{f"CAISSON_{name}": str(value) for name, value in own.items()},
            **(env or {}),
        }

    @contextmanager
    def running(self, limit_mib: int = 0, **env: str) -> Iterator[Client]:
        """The limit is on its services, its database and its VMs together."""
        with _limited(limit_mib) as (cgroup, more):
            env = {**self._env, **more, **env}
            try:
                _command(["up", "--detach"], env, cgroup)
                if not (found := ClientFile.read(self.home)):
                    raise RuntimeError("The benchmark's own installation gave no address.")
                with Client(url=found.url, api_key=found.api_key) as client:
                    yield client
            finally:
                _command(["down", "--force"], env, cgroup)


def _command(arguments: list[str], env: Mapping[str, str], cgroup: Path | None) -> None:
    argv = [sys.executable, "-P", "-m", "caisson", *arguments]
    if cgroup:
        argv = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(cgroup), *argv]
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The benchmark's own installation failed: {done.stderr.strip()}")
