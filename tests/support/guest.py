"""One VM's processes and files, through a real vmm."""

import re
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from caisson_lib.base.errors import CaissonError
from caisson_proto.api.v1 import file_pb2, process_pb2
from tests.support.installation import PATIENCE
from tests.support.worker import typed_errors

MIB = 1024 * 1024
LIMITS = {"processes": ("unlimited", "unlimited"), "open files": ("65536", "524288")}


@dataclass
class Outcome:
    stdout: bytes
    stderr: bytes
    skipped: int
    exit: process_pb2.Exit


def collect(events):
    events = list(events)
    return Outcome(
        b"".join(event.stdout for event in events),
        b"".join(event.stderr for event in events),
        sum(event.skipped for event in events),
        events[-1].exited,
    )


def read_until(events, text):
    seen = b""
    while text not in seen:
        seen += next(events).stdout
    return seen


def limits_in(text):
    """The soft and hard values of those in `LIMITS`, from a process's file `limits`."""
    found = re.findall(rf"Max ({'|'.join(LIMITS)}) +(\S+) +(\S+)", text)
    return {name: (soft, hard) for name, soft, hard in found}


@contextmanager
def refused(reason, mentioning=""):
    with pytest.raises(CaissonError) as caught:
        yield
    assert caught.value.reason == reason, caught.value.message
    assert mentioning in caught.value.message


class Guest:
    def __init__(self, worker, ref):
        self.worker = worker
        self.ref = ref

    def call(self, method, **fields):
        with typed_errors():
            return self._invoke(method, self._request(method, fields))

    def stream(self, method, **fields):
        """Closing the generator cancels the call."""
        replies = self._invoke(method, self._request(method, fields))
        try:
            with typed_errors():
                yield from replies
        finally:
            replies.cancel()

    def upload(self, method, messages):
        with typed_errors():
            return self._invoke(method, (self._request(method, fields) for fields in messages))

    def events(self, script, detach=False, idempotency_key="", **command):
        argv = ["sh", "-c", script] if isinstance(script, str) else script
        fields = {"detach": detach, "idempotency_key": idempotency_key}
        for reply in self.stream("StartProcess", command={"argv": argv, **command}, **fields):
            yield reply.event

    def attach(self, pid, offset=0):
        for reply in self.stream("AttachProcess", pid=pid, offset=offset):
            yield reply.event

    def run(self, script, **command):
        return collect(self.events(script, **command))

    def sh(self, script, **command):
        outcome = self.run(script, **command)
        assert outcome.exit.code == 0, outcome
        return outcome.stdout.decode().strip()

    def start(self, script, **command):
        (event,) = self.events(script, detach=True, **command)
        return event.started

    def kill(self, pid):
        self.call("SignalProcess", pid=pid, signal=9)

    def process(self, pid):
        return next(each for each in self.call("ListProcesses").processes if each.pid == pid)

    def write(self, path, data, method="WriteFile", **fields):
        chunks = [{"data": data[at : at + MIB]} for at in range(0, len(data), MIB)]
        return self.upload(method, [{"path": path, **fields}, *chunks, {"last": True}]).info

    def read(self, path, method="ReadFile", **fields):
        return b"".join(reply.data for reply in self.stream(method, path=path, **fields))

    def list(self, path, **fields):
        replies = self.stream("ListFiles", path=path, **fields)
        return [entry for reply in replies for entry in reply.entries]

    def number(self, path, name):
        """A figure from a file of `name value` lines. Reading it starts no process."""
        lines = (line.split() for line in self.read(path, user="root").decode().splitlines())
        return next(int(words[1]) for words in lines if words[0].rstrip(":") == name)

    def _request(self, method, fields):
        name = f"{method}Request"
        kind = getattr(process_pb2, name, None) or getattr(file_pb2, name)
        return kind(sandbox_id=self.ref.sandbox_id, **fields)

    def _invoke(self, method, request):
        stub = getattr(self.worker.processes, method, None) or getattr(self.worker.files, method)
        return stub(request, timeout=PATIENCE, wait_for_ready=True)
