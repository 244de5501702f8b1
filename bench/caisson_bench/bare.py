"""The baseline: the VMM alone, restoring a base snapshot up to its agent's first reply.

Its files and network are made before the clock starts. QEMU runs with no jail and no cgroup.
Firecracker keeps its jailer, without which it cannot find the snapshot's drives.
"""

import asyncio
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from caisson.records import SandboxInfo
from caisson_bench.gateway.namespaces import Namespace, new_namespace
from caisson_lib import link
from caisson_lib.errors import CaissonError, Reason
from caisson_lib.settings import Settings
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.guest.v1.agent_pb2 import PingRequest
from caisson_proto.vmm.v1.storage_pb2 import BaseRecord
from caisson_vmm import layout
from caisson_vmm.agent import Agent
from caisson_vmm.drivers import qemu
from caisson_vmm.drivers.firecracker import Firecracker
from caisson_vmm.images import Images
from caisson_vmm.jail import Jail, fresh_uid
from caisson_vmm.origin import Origin


def _wait_until_running(monitor: socket.socket) -> None:
    """A SYN sent any sooner can be lost, and its retry would add a second to the baseline."""
    monitor.sendall(b'{"execute": "qmp_capabilities"}{"execute": "query-status"}')
    with monitor.makefile("rb") as lines:
        if not any(b'"RESUME"' in line or b'"running": true' in line for line in lines):
            raise RuntimeError("Bare QEMU did not restore the base snapshot.")


class Bare:
    """Restores the base snapshot that a given sandbox came from."""

    def __init__(self, settings: Settings, like: SandboxInfo) -> None:
        self._settings = settings
        self._like = like
        self._shape = Shape(**vars(like.shape))
        self.name = f"bare {like.driver} restore"

    def restore_ms(self) -> float:
        with (
            new_namespace() as namespace,
            tempfile.TemporaryDirectory(prefix="bench-", dir=self._settings.home.path) as folder,
        ):
            namespace.ip(
                f"tuntap add dev {link.TAP} mode tap",
                f"link set dev {link.TAP} address {link.GATEWAY_MAC} up",
                f"address add {link.GATEWAY_ADDRESS}/{link.PREFIX_LENGTH} dev {link.TAP}",
                f"neighbour add {link.GUEST_ADDRESS} lladdr {link.GUEST_MAC} dev {link.TAP}",
            )
            self._base().copy_to(Path(folder))
            return asyncio.run(self._time(Path(folder), namespace))

    def _base(self) -> Origin:
        for path in (self._settings.home.state("vmm") / "bases").glob(f"*/{layout.RECORD}"):
            record = BaseRecord.FromString(path.read_bytes())
            if record.template == self._like.template and record.blueprint.shape == self._shape:
                return Origin(path.parent, record.blueprint)
        raise RuntimeError("The sandboxes run on another worker. Run `caisson bench` there.")

    async def _time(self, folder: Path, namespace: Namespace) -> float:
        jail = Jail(folder, fresh_uid(()), [], str(namespace.path))
        agent = Agent(jail.socket, self._settings.vmm.guest_timeout_seconds)
        restored = self._qemu if self._like.driver == "qemu" else self._firecracker
        async with restored(jail) as started:
            try:
                await agent.ask(PingRequest())
                return (time.perf_counter() - started) * 1000
            finally:
                agent.end(CaissonError(Reason.UNAVAILABLE, "The measurement is over."))

    @asynccontextmanager
    async def _qemu(self, jail: Jail) -> AsyncIterator[float]:
        driver = qemu.Qemu(self._like.emulated)
        await driver.prepare(lambda _: None)
        ours, theirs = socket.socketpair()
        with ours, theirs, open(jail.folder / layout.STATE, "rb") as state:
            argv = [
                qemu.PROGRAM,
                *qemu.machine_arguments(self._shape, self._like.emulated, driver.version),
                *("-chardev", f"socket,id=qmp,fd={theirs.fileno()}", "-mon", "qmp,mode=control"),
                *("-incoming", f"fd:{state.fileno()}"),
            ]
            started = time.perf_counter()
            with link.inside(jail.namespace):
                process = subprocess.Popen(  # noqa: ASYNC220
                    argv,
                    cwd=jail.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno(), state.fileno()],
                )
            try:
                theirs.close()
                _wait_until_running(ours)
                yield started
            finally:
                process.kill()
                process.wait()

    @asynccontextmanager
    async def _firecracker(self, jail: Jail) -> AsyncIterator[float]:
        driver = Firecracker(Images(self._settings.image_cache, self._settings.vmm))
        await driver.prepare(lambda _: None)
        started = time.perf_counter()
        try:
            await driver.restore(jail, self._shape)
            yield started
        finally:
            await jail.destroy()
