"""microsandbox through its own Python SDK, with its defaults. Each method gives milliseconds."""

import time
import uuid

from microsandbox import Image, PullPolicy, Sandbox, Snapshot

_IMAGE = "base"


class Peer:
    def __init__(self, cpus, memory_mib):
        self._options = {"cpus": cpus, "memory": memory_mib, "pull_policy": PullPolicy.NEVER}

    async def prepare(self, archive):
        """Loads the image, and snapshots a sandbox that has run a command."""
        await Image.load(str(archive), tag=_IMAGE)
        box = await self._create("original")
        await box.exec("echo", ["warm"])
        self._snapshot = await Snapshot.create("warm", from_sandbox="original", full=True)
        await box.destroy(force=True)

    async def boot(self):
        return await _first_output(self._create)

    async def restore(self):
        return await _first_output(self._restore)

    def _create(self, name):
        return Sandbox.create(name, image=_IMAGE, **self._options)

    def _restore(self, name):
        return Sandbox.restore(self._snapshot, name=name, cow_memory=True)


async def _first_output(start):
    word = uuid.uuid4().hex
    started = time.perf_counter()
    box = await start(word)
    output = await box.exec("echo", [word])
    taken = time.perf_counter() - started
    await box.destroy(force=True)
    assert output.stdout_text == f"{word}\n", output.stderr_text
    return taken * 1000
