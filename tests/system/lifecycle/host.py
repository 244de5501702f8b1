"""An installation as its user and its operator see it."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

from caisson import Client, Sandbox
from tests.support.installation import wait_for

# One on the writable disk, never synced, and one that is only in memory.
MARK_FILES = ("/home/user/mark", "/dev/shm/mark")


def each(work, items):
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(work, items))


def mark(box, paths=MARK_FILES):
    """Writes something new into a sandbox, and returns it."""
    text = secrets.token_hex(8)
    for path in paths:
        box.files.write(path, text)
    return text


def marks(box, paths=MARK_FILES):
    return {box.files.read_text(path) for path in paths}


def reaches(box, state):
    wait_for(lambda: box.refresh().state == state, f"{box.id} to be {state}")


def checkpointed(box):
    """Waits until its checkpoint has all that it has done so far."""
    now = datetime.now(UTC)
    wait_for(lambda: (box.refresh().checkpoint_time or now) > now, f"a checkpoint of {box.id}")


def kinds(box):
    return [event.kind for event in box.events()]


class Host:
    def __init__(self, installation):
        self.installation = installation
        self.store = installation.home.path / "store" / "v1"
        self.connect()

    def connect(self, **options):
        self.client = Client(self.installation.url, self.installation.api_key, **options)

    def create(self, template=None, **options):
        return Sandbox.create(template, client=self.client, **options)

    def sandboxes(self):
        return Sandbox.list(client=self.client)

    def machines(self):
        return {path.name for path in self._machines_folder().iterdir()}

    def vm_pid(self, box):
        return int((self._machines_folder() / box.id / "pid").read_text().split()[0])

    def _machines_folder(self):
        return self.installation.home.state("vmm") / "machines"

    def objects(self):
        """Snapshots and volume revisions, without the images that they share."""
        return {path for path in (self.store / "objects").iterdir() if path.name.isalnum()}

    def delete_everything(self, but=()):
        """Spares the sandboxes `but`, and their volumes."""
        kept = {box.id for box in but}
        each(Sandbox.delete, [box for box in self.sandboxes() if box.id not in kept])
        each(self.client.snapshots.delete, self.client.snapshots.list())
        mounted = {mount.volume for box in but for mount in box.info.volumes}
        each(self.client.volumes.delete, {v.name for v in self.client.volumes.list()} - mounted)

    def holds_nothing(self, but=()):
        """Waits until no VM, namespace, cgroup or file is left, other than the files `but`."""
        spared, deadline = {f"file {path}" for path in but}, time.monotonic() + 60
        while (left := self.installation.leftovers() - spared) and time.monotonic() < deadline:
            time.sleep(0.3)
        assert not left, left


@contextmanager
def emptied_afterwards(installation):
    """Ends by deleting all that was made, after which nothing may be left."""
    host = Host(installation)
    yield host
    installation.wait_ready()
    host.delete_everything()
    host.holds_nothing()
    host.client.close()
