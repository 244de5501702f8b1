"""One machine of a cluster, whose services run by `caisson serve` with no supervisor."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import caisson_netgw.namespaces.cleanup
import caisson_vmm.worker.cleanup
from caisson_host.installation import health
from caisson_lib.base.home import Home
from caisson_lib.settings import parse_settings
from caisson_vmm.host.layout import machines_folder
from caisson_vmm.machines.manager import BASE_PREFIX
from tests.support.installation import CAISSON, ROUTINE, as_toml, wait_for
from tests.support.needs import uses


class Machine:
    def __init__(self, name, namespace, address, services, tables, env=None):
        uses("vm")
        self.name, self.namespace, self.address, self.services = name, namespace, address, services
        self.home = Home(Path(tempfile.mkdtemp(prefix=f"caisson-{name}-")).resolve())
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("CAISSON_")}
        self.env = inherited | {"CAISSON_HOME": str(self.home.path), **(env or {})}
        # Variables for one service alone.
        self.env_of = {service: {} for service in services}
        self._processes = {}
        text = "".join(f"{key} = {as_toml(value)}\n" for key, value in tables.items())
        (self.home.path / "caisson.toml").write_text(text)
        self.settings = parse_settings(self.home, text, {})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill(*self._processes)
        with self.namespace.entered():
            caisson_vmm.worker.cleanup.remove_all(self.settings)
            caisson_netgw.namespaces.cleanup.remove_all(self.settings)
        shutil.rmtree(self.home.runtime, ignore_errors=True)
        shutil.rmtree(self.home.path)

    def launch(self, *services):
        for service in services or self.services:
            with self.namespace.entered(), (self.home.path / f"{service}.log").open("ab") as log:
                self._processes[service] = subprocess.Popen(
                    [CAISSON, "serve", service],
                    env=self.env | self.env_of[service],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )

    def wait_ready(self, *services):
        def serves(service):
            assert self._processes[service].poll() is None, self.log(service)[-2000:]
            return health.is_serving(self.home, service)

        for service in services or self.services:
            wait_for(lambda service=service: serves(service), f"{service} on {self.name}")

    def start(self, *services):
        self.launch(*services)
        self.wait_ready(*services)

    def kill(self, *services):
        for service in services:
            process = self._processes.pop(service)
            process.kill()
            process.wait()

    def cli(self, *arguments, check=True):
        with self.namespace.entered():
            done = subprocess.run(
                [CAISSON, *map(str, arguments)], env=self.env, capture_output=True, text=True
            )
        assert not check or done.returncode == 0, f"caisson {arguments}: {done.stderr}"
        return done

    def log(self, service):
        path = self.home.path / f"{service}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def odd_lines(self, most=12):
        for service in self.services:
            # Keyed without numbers, so that a repeated line shows once.
            odd = {
                re.sub(r"[0-9a-f]{8,}|\d", "", line): f"[{self.name} {service}] {line[:1500]}"
                for line in self.log(service).splitlines()
                if not ROUTINE.search(line)
            }
            yield from list(odd.values())[-most:]

    def sandbox_ids(self):
        """Those that have files here. A worker may boot a base of its own accord at any time."""
        return {name for name in self._machine_ids() if not name.startswith(BASE_PREFIX)}

    def _machine_ids(self):
        return {folder.name for folder in machines_folder(self.home).iterdir()}

    def vm_state(self, sandbox_id):
        """As the kernel has it: `T` if it is frozen, and nothing if it has ended."""
        try:
            pid = (machines_folder(self.home) / sandbox_id / "pid").read_text()
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except (FileNotFoundError, ProcessLookupError):
            return ""
        return "" if state == "Z" else state

    def leftovers(self):
        """What sandboxes hold here: files, networks and cgroups."""
        networks = (self.home.runtime / "netgw").glob("networks/[!.]*")
        cgroups = (
            name
            for _, names, _ in os.walk("/sys/fs/cgroup")
            for name in names
            if self.home.id in name and not name.endswith("-pager")
        )
        return [*self._machine_ids(), *networks, *cgroups]
