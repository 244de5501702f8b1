"""Rounds of write, checkpoint, kill and recover, checked against a record of what was written.

TESTS_LEDGER_ROUNDS sets how many, and TESTS_LEDGER_SEED which writes and kills.
"""

import copy
import os
import random
import re
import signal
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from tests.support.installation import NAMES, wait_for
from tests.system.lifecycle import ledger_keeper as keeper
from tests.system.lifecycle.host import checkpointed

ROUNDS = int(os.environ.get("TESTS_LEDGER_ROUNDS", "5"))
SEED = os.environ.get("TESTS_LEDGER_SEED", "1")
PATIENCE = 900 + 300 * ROUNDS
_INTERVAL_SECONDS = 2
_SERVICES = (*NAMES, "pager")


class Ledger:
    """What each of the keeper's places should hold."""

    def __init__(self):
        self._places = [bytearray(keeper.SIZE) for _ in (*keeper.FILES, "heap")]

    def after(self, entry):
        later = copy.deepcopy(self)
        for place, contents in enumerate(later._places):
            keeper.apply(entry, place, contents)
        return later

    @property
    def digests(self):
        return [keeper.digest(contents) for contents in self._places]


class Rounds:
    def __init__(self, host, most_victims):
        self.host, self.ledger, self.tally = host, Ledger(), Counter()
        self._most_victims = most_victims
        volume = host.client.volumes.create("ledger", size=32)
        self.box = host.create(volumes={"/data": volume}, checkpoint_every="1d")
        self.box.files.write("keeper.py", Path(keeper.__file__).read_bytes())
        self.box.run(["mkfifo", keeper.ASK, keeper.ANSWER], check=True)
        self._pid = self.box.processes.start(["python3", "keeper.py"]).pid
        self._sequence = 0

    def ask(self, entry=""):
        script = f"echo {entry} > {keeper.ASK}; cat {keeper.ANSWER}"
        return self.box.run(["sh", "-c", script], check=True).stdout.split()

    def play(self, name):
        """One entry is in a checkpoint for certain. The next races with a checkpoint and a kill."""
        chance = random.Random(name)
        self.ask(f"{name}a")
        self.box.set_timers(checkpoint_every=_INTERVAL_SECONDS)
        checkpointed(self.box)
        earlier = self.ledger.after(f"{name}a")
        self.ask(f"{name}b")
        written, self.newest = datetime.now(UTC), earlier.after(f"{name}b")
        time.sleep(chance.choice((0, chance.uniform(0, 2 * _INTERVAL_SECONDS))))
        promised = self.box.refresh().checkpoint_time > written

        victims = self._kill(chance)
        self.event = wait_for(self._recovery, f"the recovery of round {name}")
        assert re.search(r"up to \d+ s of work was lost", self.event.detail)
        # In an emulated host, checkpoints this often leave the guest little time.
        self.box.set_timers(checkpoint_every="1d")
        # The checkpoint may hold the command that gives the second entry.
        wait_for(lambda: self._running() == {self._pid}, "the keeper alone")
        found = self.ask()
        self.ledger = self.newest if promised or found == self.newest.digests else earlier
        assert found == self.ledger.digests, f"round {name}, {victims} killed: {self.event.detail}"
        self.tally.update(
            {"rounds": 1, "services killed": len(victims), "went back": self.ledger is earlier}
        )

    def check_salvage(self):
        """The last lost VM's disks have every entry, whichever checkpoint it came back from."""
        (snapshot_id,) = re.findall(r"are snapshot (\w+)", self.event.detail)
        with self.host.create(snapshot_id) as booted:
            found = [keeper.digest(booted.files.read(path)) for path in keeper.FILES[:2]]
        assert found == self.newest.digests[:2]

    def _kill(self, chance):
        """The VM, and in a third of the rounds some services: before it, or while it recovers."""
        pid = self.host.vm_pid(self.box)
        victims = chance.sample(_SERVICES, chance.randint(1, self._most_victims))
        victims *= chance.random() < 1 / 3
        first = chance.randint(0, len(victims))
        for name in victims[:first]:
            self._kill_service(name)
        os.kill(pid, signal.SIGKILL)
        if victims:
            time.sleep(chance.uniform(0, 2))
            for name in victims[first:]:
                self._kill_service(name)
            self.host.installation.wait_ready()
        return victims

    def _kill_service(self, name):
        if name in NAMES:
            self.host.installation.kill(name)
            return
        for pid in self.host.installation.pager_pids():
            with suppress(FileNotFoundError, ProcessLookupError):  # A new vmm has replaced it.
                if b"caisson_vmm.pager" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, signal.SIGKILL)

    def _recovery(self):
        for event in self.box.events(after=self._sequence):
            self._sequence = event.sequence
            assert event.kind != "recover_failed", event.detail
            self.tally[event.kind] += event.kind != "updated"
            if event.kind == "recovered":
                return event
        return None

    def _running(self):
        return {process.pid for process in self.box.processes.list() if process.exit is None}


def keep_a_ledger(host, most_victims=None):
    rounds, began = Rounds(host, most_victims or len(_SERVICES)), time.monotonic()
    for number in range(ROUNDS):
        rounds.play(f"{SEED}.{number}")
        print(f"{time.monotonic() - began:.0f} s: {dict(+rounds.tally)}", flush=True)
    assert rounds.tally["lost"] == rounds.tally["recovered"] == ROUNDS
    rounds.check_salvage()
