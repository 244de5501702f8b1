"""A real pager on a real mount, with the vmm's side of it in a thread, and no VM."""

import asyncio
import os
import random
import secrets
import signal
import threading
from contextlib import AsyncExitStack, closing
from pathlib import Path

import pytest

from caisson_lib.base.home import Home
from caisson_lib.settings import parse_settings
from caisson_proto.vmm.v1.storage_pb2 import Manifest, ServedFile
from caisson_vmm.host.delegation import members
from caisson_vmm.serving.open import open_serving
from caisson_vmm.serving.process import cgroups_of
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.open import open_objects
from caisson_vmm.worker.cleanup import remove_all
from tests.support.installation import wait_for
from tests.support.keys import FixedKeys
from tests.support.stored import KEY


class Host:
    def __init__(self, path):
        self.home = Home(path)
        self.settings = parse_settings(self.home, "", {})
        self.keys = FixedKeys()
        self.folder = self.home.state("vmm") / "bases" / "one"
        self.folder.mkdir(parents=True)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self._stack = AsyncExitStack()

    def call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def start_vmm(self):
        self.objects = open_objects(self.settings, self.keys)
        opened = open_serving(self.settings, self.objects, lambda: None)
        self.serving = self.call(self._stack.enter_async_context(opened))

    def stop_vmm(self):
        self.call(self._stack.aclose())

    def close(self):
        self.stop_vmm()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        remove_all(self.settings)

    def pids(self, program):
        found = []
        for pid in members(cgroups_of(self.home)[0]):
            try:
                if Path(f"/proc/{pid}/comm").read_text().startswith(program):
                    found.append(pid)
            except OSError:
                continue
        return found

    def kill(self, program):
        (pid,) = wait_for(lambda: self.pids(program), program, 30)
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: pid not in self.pids(program), f"{program} to die", 30)

    def store(self, delta):
        with closing(self.objects.writer()) as writer:
            manifest = Manifest(files={"f": writer.put_file(delta, KEY)})
            writer.add(object_id := secrets.token_hex(4), manifest, KEY)
            writer.commit()
        return object_id, manifest.files["f"]

    def serve(self, size, writable=False):
        """A stored file with data and holes: its path, its content, and its object."""
        rng, content = random.Random(size), bytearray(size)
        for start in range(0, size, 1 << 20):
            length = min(rng.choice([0, 5000, 300_000, 1 << 20, 1 << 20]), size - start)
            content[start : start + length] = rng.randbytes(length)
        (source := self.home.path / secrets.token_hex(4)).write_bytes(content)
        object_id, stored = self.store(Delta.of_file(source))
        record = ServedFile(content=stored, writable=writable)
        file = self.call(self.serving.files.serve(path := self.folder / object_id, record))
        self.call(self.serving.files.pin([file]))
        # Only a first close waits for the pager. A new pager would make one, of our descriptors.
        path.open().close()
        return path, content, object_id

    def unpacked(self, stored):
        self.objects.unpack(stored, target := self.home.path / secrets.token_hex(4))
        return target.read_bytes()


@pytest.fixture
def host(tmp_path, needs_root):
    with closing(Host(tmp_path)) as host:
        host.start_vmm()
        yield host
