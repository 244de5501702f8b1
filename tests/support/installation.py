"""A real installation in a temporary home, started and stopped by the real command line."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import httpx

from caisson._connection.tls import tls_context
from caisson_host.installation import health, postgres, processes
from caisson_host.installation.client_file import ClientFile
from caisson_host.installation.launch import settings_copy
from caisson_host.installation.log_files import log_path
from caisson_lib.base.guest_network import inside
from caisson_lib.base.home import Home
from caisson_lib.settings import CLIENT_VARIABLES, parse_settings
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.netgw.v1.record_pb2 import NetworkRecord
from caisson_proto.vmm.v1.machine_pb2 import PrepareBaseRequest
from caisson_proto.vmm.v1.machine_pb2_grpc import MachineServiceStub
from caisson_vmm.host.delegation import members
from caisson_vmm.serving.process import cgroups_of
from tests.support.needs import uses
from tests.support.seed import Seed

CACHE = Path(os.environ.get("CAISSON_VMM_CACHE_DIR") or "/var/cache/caisson-tests")
CAISSON = str(Path(sys.executable).with_name("caisson"))
PATIENCE = 300
NAMES = (processes.POSTGRES, *processes.SERVICES)
# Files that any installation has, whatever sandboxes came and went.
_FURNITURE = re.compile(
    r"(logs|postgres|vault|failpoints|cache|vmm/(bases|cache|pager|mount))(/.*)?|client\.json|caisson\.toml"
    r"|store/v1/(chunks/.*|objects/image-.*)|store/v1/sweeps/.*|netgw/audit/.*"
    r"|[a-z]+\.(pid|sock|lock|failures|toml)|rpc/.*|launch\.json|ready"
)
ROUTINE = re.compile(r'"level": "info"| LOG: |waiting for the database|the database system is')


def wait_for(condition, what, seconds=PATIENCE):
    """Gives the condition's first true result."""
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # A costly question must leave the processor to what it waits for.
        time.sleep(min(max(0.1, 4 * (time.monotonic() - asked)), 2))


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {as_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return json.dumps(value, default=str)


class Failpoint:
    def __init__(self, path):
        self._armed = path
        self._reached = path.with_name(f"{path.name}.reached")

    @property
    def reached(self):
        return self._reached.exists()

    def arm(self):
        self._armed.touch()

    def wait(self):
        wait_for(lambda: self.reached, f"failpoint {self._armed.name}")

    def release(self):
        self._armed.unlink(missing_ok=True)
        self._reached.unlink(missing_ok=True)


class Installation:
    """Runs from `with` until the block ends, and leaves nothing behind.

    `settings` is the settings file as a dictionary. `namespace` is the path of a network namespace
    for the services and `cli`; enter it with `entered()` to use `http` or the SDK. `parent` is the
    folder to put the home in. `start=False` leaves the first `up` to the test.

    It starts from the seed that installations share, and has the template `base` prepared in its
    default shape, which is E2B's default too. With `seeded=False` or `start=False` it starts from
    nothing, and its guests have ASLR, as a user's does.
    """

    def __init__(
        self, settings=None, namespace=None, env=None, parent=None, start=True, seeded=True
    ):
        uses("vm")
        self.home = Home(Path(tempfile.mkdtemp(prefix="caisson-", dir=parent)).resolve())
        self.namespace = namespace
        self.http = None
        self._start, self._seeded = start, seeded
        self._failpoints = self.home.path / "failpoints"
        self._failpoints.mkdir()
        self._failpoints.chmod(0o777)
        # Settings for the machine, such as the driver, pass through. Another home's do not.
        own = (*CLIENT_VARIABLES, "CAISSON_CONFIG", "CAISSON_VMM_CACHE_DIR")
        self.env = {
            **{name: value for name, value in os.environ.items() if name not in own},
            "CAISSON_HOME": str(self.home.path),
            "CAISSON_TEST_FAILPOINTS": str(self._failpoints),
            **(env or {}),
        }
        self._tables = {
            "api": {"port": 0, "grpc_port": 0},
            # An emulated boot shares the processor with other suites.
            "vmm": {"cache_dir": CACHE, "boot_timeout_seconds": PATIENCE},
        }
        if start and seeded:
            self.configure({"vmm": {"aslr_in_emulation": False}})
            self.configure({"api": {"e2b_default_template": "base"}})
        # Pools of a steady size, so that a test can count VMs.
        self.configure({"scheduler": {"pool_max_size": 0}})
        # Builds in the default shape, which needs no base of its own. An earlier release, which a
        # test may start instead, has no such settings.
        if start:
            self.configure({"scheduler": {"build_cpus": 1, "build_memory_mib": 512}})
        self.configure(settings or {})

    def __enter__(self):
        try:
            if self._start and self._seeded:
                self._up_from_the_seed()
            elif self._start:
                self.up()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.complaints(), file=sys.stderr)
        if self.http:
            self.http.close()
        try:
            shutil.rmtree(self._failpoints, ignore_errors=True)
            # With the scheduler gone, no time goes on suspending sandboxes that nobody wants.
            processes.stop(self.home, processes.SUPERVISOR)
            processes.stop_services(self.home)
            self.down(force=True)
        finally:
            assert not self._mounts(), "still mounted"
            shutil.rmtree(self.home.path)

    def _up_from_the_seed(self):
        seed, defaults = Seed(CACHE), self.settings.scheduler
        shape = Shape(
            cpus=defaults.default_cpus,
            memory_mib=defaults.default_memory_mib,
            disk_mib=defaults.default_disk_mib,
        )
        seed.plant(self.home, shape)
        self.up()
        with health.connect(self.home, "vmm") as channel:
            request = PrepareBaseRequest(template="base", shape=shape)
            list(MachineServiceStub(channel).PrepareBase(request))
        seed.keep_base(self.home, shape)

    def configure(self, settings):
        """Merges in settings. Each service reads them at its next start, as after `kill`."""
        for name, value in settings.items():
            is_table = isinstance(value, dict)
            self._tables[name] = self._tables.get(name, {}) | value if is_table else value
        text = "".join(f"{name} = {as_toml(value)}\n" for name, value in self._tables.items())
        self.settings = parse_settings(self.home, text, self.env)
        (self.home.path / "caisson.toml").write_text(text)
        if settings_copy(self.home).exists():
            settings_copy(self.home).write_text(text)

    def entered(self):
        """Moves this thread into the installation's network namespace."""
        return inside(self.namespace) if self.namespace else nullcontext()

    def argv(self, *arguments):
        enter = ["nsenter", f"--net={self.namespace}"] if self.namespace else []
        return [*enter, CAISSON, *map(str, arguments)]

    def cli(self, *arguments, input=None, check=True, env=None, **options):
        """Runs `caisson`. Output is text, unless `input` is bytes or `text` is false."""
        options.setdefault("text", not isinstance(input, bytes))
        options |= {"stdin": subprocess.DEVNULL} if input is None else {"input": input}
        result = subprocess.run(
            self.argv(*arguments), env=self.env | (env or {}), capture_output=True, **options
        )
        assert not check or result.returncode == 0, f"caisson {arguments}: {result.stderr}"
        return result

    def up(self, *arguments):
        self.started = self.cli("up", "--detach", *arguments)
        self.connect()
        return self.started

    def connect(self):
        """Reads client.json."""
        client = ClientFile.read(self.home)
        self.url, self.grpc_address, self.api_key = client.url, client.grpc_address, client.api_key
        if self.http:
            self.http.close()
        self.http = httpx.Client(
            base_url=client.endpoint.named_url,
            verify=tls_context(client.endpoint),
            headers={"authorization": f"Bearer {self.api_key}"},
            timeout=PATIENCE,
            trust_env=False,
        )

    def down(self, force=False, check=True):
        return self.cli("down", *["--force"] * force, check=check)

    def pid(self, name):
        return processes.find(self.home, name)

    def pager_pids(self):
        """The pager's and its holder's."""
        return [pid for cgroup in cgroups_of(self.home)[:1] for pid in members(cgroup)]

    def kill(self, name):
        """kill -9, returning once it is dead. The supervisor starts it again."""
        pid = wait_for(lambda: self.pid(name), f"{name} to run")
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: self.pid(name) != pid, f"{name} to die")

    @contextmanager
    def killed(self, name):
        """kill -9, and keeps it dead until the block ends. Then waits until it serves again."""
        with self.failpoint(f"supervisor.start.{name}"):
            self.kill(name)
            yield
        self.wait_ready(name)

    def wait_ready(self, name=None):
        """Waits for one process to serve, or for all of them and the worker's report."""
        if name == processes.POSTGRES:
            wait_for(lambda: postgres.accepts_connections(self.home), name)
        elif name:
            wait_for(lambda: health.is_serving(self.home, name), name)
        else:
            for each in (
                processes.SERVICES if self.settings.database_url.get_secret_value() else NAMES
            ):
                self.wait_ready(each)
            wait_for(lambda: health.reported_worker(self.home, self.settings.vmm.worker_id), "vmm")

    @contextmanager
    def failpoint(self, name):
        """Arms a failpoint. `wait()` returns once a service has stopped at it."""
        point = Failpoint(self._failpoints / name)
        point.arm()
        try:
            yield point
        finally:
            point.release()

    def log(self, name):
        path = log_path(self.home, name)
        return path.read_text(errors="replace") if path.exists() else ""

    def complaints(self, most=15):
        """The last lines of each log that are not routine."""
        lines = []
        for name in (processes.SUPERVISOR, *NAMES):
            # Keyed without numbers, so that a repeated line shows once.
            odd = {
                re.sub(r"\d", "", line): f"[{name}] {line}"
                for line in self.log(name).splitlines()
                if not ROUTINE.search(line)
            }
            lines += list(odd.values())[-most:]
        return "\n".join(lines)

    def leftovers(self):
        """What sandboxes hold: VMs and other processes, namespaces, cgroups, mounts and files.

        The services and their own files don't count, nor do bases, spare namespaces and the store's
        chunks. After `down` every process and run-time file counts.
        """
        found = {*self._processes(), *self._cgroups(), *self._mounts(), *self._files()}
        return found - {f"{kind} {path}" for path in self._spares() for kind in ("mount", "file")}

    def _spares(self):
        """Namespaces that netgw has made ahead of need, up to as many as it should."""
        if not self.pid("netgw"):
            return []
        folder, claimed = self.home.runtime / "netgw", set()
        for record in folder.glob("networks/[!.]*"):
            with suppress(FileNotFoundError):
                claimed.add(NetworkRecord.FromString(record.read_bytes()).namespace)
        free = [path for path in folder.glob("namespaces/*") if path.name not in claimed]
        return free[: self.settings.netgw.spare_namespaces]

    def _processes(self):
        services = {self.pid(name) for name in (*NAMES, processes.SUPERVISOR)} - {None}
        home = os.fsencode(self.home.path)
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                name, _, stat = (folder / "stat").read_text().rpartition(")")
                state, parent = stat.split()[:2]
                if state == "Z" or int(folder.name) in (*services, os.getpid()):
                    continue
                if int(parent) in (self.pid(processes.POSTGRES), os.getpid()):
                    continue
                if services and int(folder.name) in self.pager_pids():
                    continue
                if (
                    self.home.id in (folder / "cgroup").read_text()
                    or self._is_postgres(folder)
                    or b"CAISSON_HOME=%b\0" % home in (folder / "environ").read_bytes()
                ):
                    yield f"process {name})"
        for pid in services:
            for link in Path(f"/proc/{pid}/fd").glob("*"):
                with suppress(OSError):
                    target = os.readlink(link)
                    if target.startswith("net:") and target != os.readlink(f"/proc/{pid}/ns/net"):
                        yield f"namespace {target}"

    def _is_postgres(self, process):
        """It has no environment to tell by, but it works in its data directory."""
        data = self.home.state("postgres") / "data"
        return data.exists() and (process / "cwd").samefile(data)

    def _cgroups(self):
        own = f"caisson-{self.home.id}-pager" if self.pid(processes.SUPERVISOR) else ""
        for parent, names, _ in os.walk("/sys/fs/cgroup"):
            ours = (name for name in names if self.home.id in name and name != own)
            yield from (f"cgroup {parent}/{name}" for name in ours)

    def _mounts(self):
        points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines())
        roots = (f"{self.home.path}/", f"{self.home.runtime}/")
        return [f"mount {point}" for point in points if point.startswith(roots)]

    def _files(self):
        stopped = not self.pid(processes.SUPERVISOR)
        if stopped and self.home.runtime.exists():
            yield f"file {self.home.runtime}"
        for root in (self.home.path, self.home.runtime):
            for parent, folders, files in os.walk(root):
                relative = Path(parent).relative_to(root)
                folders[:] = [f for f in folders if not _FURNITURE.fullmatch(str(relative / f))]
                # A sandbox's own folder counts even when it is empty.
                own = folders if relative.name in ("machines", "unpacked") else []
                for name in (*files, *own):
                    if not _FURNITURE.fullmatch(str(relative / name)):
                        yield f"file {root / relative / name}"
