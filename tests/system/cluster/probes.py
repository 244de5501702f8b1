"""What tells a cluster's state from outside it."""

import itertools
from contextlib import contextmanager

from caisson import Sandbox
from tests.support.cluster.whole import OUTSIDE
from tests.support.installation import wait_for
from tests.support.testbed import addresses
from tests.support.testbed.listening import Listening

BEACON_PORT = 7000
BEACON_RULE = f"tcp://api.test:{BEACON_PORT}"
_BEACON = f"""
trap '' PIPE
while sleep 0.5; do
    (exec 3<>/dev/tcp/api.test/{BEACON_PORT} && while echo >&3; do sleep 0.5; done) 2>/dev/null
done
"""
_HELD = (
    *(f"scheduler.{name}" for name in ("objects", "holds", "garbage", "attachments")),
    "scheduler.sandboxes WHERE state <> 'deleted' OR owner IS NOT NULL",
    "vault.grants",
)


class Beacon:
    """Which worker each signal came from, of a guest that sends two a second."""

    def __init__(self):
        self.heard = []

    def light(self, box):
        box.processes.start(_BEACON)
        self.wait_from(box.info.worker_id)

    def wait_from(self, name):
        since = len(self.heard)
        wait_for(lambda: name in self.heard[since:], f"a signal from {name}")

    @property
    def places(self):
        return [name for name, _ in itertools.groupby(self.heard)]

    def hear(self, connection):
        (name,) = (name for name, at in OUTSIDE.items() if at == connection.getpeername()[0])
        while connection.recv(4096):
            self.heard.append(name)


@contextmanager
def listening_beacon(cluster):
    beacon = Beacon()
    with Listening() as listening:
        with cluster.internet.hosts.entered():
            listening.tcp(addresses.API, BEACON_PORT, beacon.hear)
        yield beacon


def create_on(cluster, name, *template, **options):
    others = [each for each in cluster.workers if each != name]
    assert not any(cluster.worker_record(each).sandboxes for each in others)
    for each in others:
        cluster.client.workers.drain(each)
    try:
        return Sandbox.create(*template, client=cluster.client, **options)
    finally:
        for each in others:
            cluster.client.workers.undrain(each)


def leftovers(cluster):
    found = [each for worker in cluster.workers.values() for each in worker.leftovers()]
    counts = ", ".join(f"(SELECT count(*) FROM {rows})" for rows in _HELD)
    held = cluster.database.value(f"SELECT {counts}").split("|")
    found += [rows for rows, count in zip(_HELD, held, strict=True) if int(count)]
    found += [each.key for each in cluster.bucket.list("objects") if "image-" not in each.key]
    return found
