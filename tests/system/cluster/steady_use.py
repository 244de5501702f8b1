"""Users who never stop, and who note what they were told had been done."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from caisson import Sandbox, errors
from tests.support.installation import wait_for


class _StoppedError(Exception):
    pass


class SteadyUse:
    """`keeper` lives throughout, and fills the quota of its scope."""

    def __init__(self, clients, keeper, volume):
        self._clients, self._keeper, self._volume = clients, keeper, volume
        self._stop, self._abandon = threading.Event(), threading.Event()
        self._threads = ThreadPoolExecutor()
        self.kept, self.stored = [], []
        self.steps = {"keep": 0, "cycle": 0, "push": 0}

    def __enter__(self):
        self._users = [self._threads.submit(self._repeat, name) for name in self.steps]
        return self

    def __exit__(self, failure, *_):
        self._stop.set()
        if failure:
            self._abandon.set()
        self._threads.shutdown()
        if not failure:
            self.check()

    def check(self):
        for user in self._users:
            if user.done():
                user.result()

    def goes_on(self, *names):
        """Waits until each user has made two more calls, so one that began after now."""
        goal = {name: self.steps[name] + 2 for name in names or self.steps}
        wait_for(
            lambda: self.check() or all(self.steps[name] >= n for name, n in goal.items()),
            f"{list(goal)} to go on",
        )

    def _repeat(self, name):
        for number in itertools.count():
            getattr(self, f"_{name}")(number, self._clients[number % 2])
            if self._stop.wait(0.5):
                return

    def _do(self, name, call):
        while not self._abandon.is_set():
            try:
                result = call()
            except errors.UnavailableError:
                self._abandon.wait(0.5)
            else:
                self.steps[name] += 1
                return result
        raise _StoppedError

    def _keep(self, number, client):
        box = self._do("keep", lambda: Sandbox.connect(self._keeper.id, client=client))
        self._do("keep", lambda: box.files.write(f"/dev/shm/kept/{number}", "x"))
        self.kept.append(str(number))

    def _cycle(self, number, client):
        volumes = {"/data": self._volume}
        box = self._do("cycle", lambda: Sandbox.create(client=client, volumes=volumes))
        self._do("cycle", lambda: box.files.write(f"/data/{number}", "x", user="root"))
        self._do("cycle", lambda: box.files.write("/dev/shm/mark", str(number)))
        self._do("cycle", box.suspend)
        assert self._do("cycle", lambda: box.files.read_text("/dev/shm/mark")) == str(number)
        self._do("cycle", box.delete)
        self.stored.append(str(number))

    def _push(self, number, client):
        def exceed():
            try:
                Sandbox.create(client=client, scope=self._keeper.info.scope, wait=0)
            except errors.QuotaExceededError:
                return
            raise AssertionError("a sandbox was made beyond the quota")

        self._do("push", exceed)
