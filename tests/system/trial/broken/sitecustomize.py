"""On PYTHONPATH, breaks the part of a service that CAISSON_TEST_BROKEN names."""

import os
import sys


def zeros_are_holes():
    """As where a file system drops written zeros, and a hole is read as an unchanged page."""
    from caisson_vmm.model.pages import PAGE
    from caisson_vmm.store import delta

    whole = delta.Delta.read

    def read(self, index):
        if not self.base:
            return whole(self, index)
        newest = self.patches[-1]
        bits = newest.pages.get(index, 0)
        with open(newest.path, "rb", 0) as file:
            segment = os.pread(file.fileno(), delta.SEGMENT, newest.origin + index * delta.SEGMENT)
        # Only long runs, as in a file system's records, so that the guest lives to be asked.
        for first in range(0, delta.SEGMENT // PAGE, 32):
            if not segment[first * PAGE : (first + 32) * PAGE].strip(b"\0"):
                bits &= ~(0xFFFFFFFF << first)
        patches = [*self.patches[:-1], delta.Patch(newest.path, {index: bits}, newest.origin)]
        return whole(delta.Delta(self.size, patches, self.base), index)

    delta.Delta.read = read


def resumes_cold():
    """Every call succeeds, and the memory is gone."""
    from caisson._sync.sandbox import Sandbox

    resume = Sandbox.resume
    Sandbox.resume = lambda self: resume(self, cold=True)


def cannot_store():
    from caisson_vmm.store import delta

    def read(self, index):
        if self.base:
            raise OSError(5, "Input/output error", "https://me:hunter2@disk.test")
        return whole(self, index)

    whole, delta.Delta.read = delta.Delta.read, read


def attaches_no_secret():
    from caisson_netgw.broker import fork_client
    from caisson_netgw.policy import request_checks

    fork_client._INHERITED += ("CAISSON_TEST_BROKEN",)
    request_checks.may_carry = lambda *_: False


def allows_every_host():
    from caisson._sync.sandbox import Sandbox

    create = Sandbox.create

    def wider(*, allow, **options):
        return create(allow=[*allow, allow[0].replace("allowed", "forbidden")], **options)

    Sandbox.create = wider


def does_not_start():
    os.write(2, b"the vault is broken\n")
    os._exit(1)


_IN_PROCESS = {
    zeros_are_holes: "caisson_vmm",
    resumes_cold: "--trial",
    cannot_store: "caisson_vmm",
    attaches_no_secret: "caisson_netgw",
    allows_every_host: "--trial",
    does_not_start: "caisson_vault",
}
_STARTED_AS = [argument.removesuffix(".fork_server") for argument in sys.orig_argv]
for _break, _argument in _IN_PROCESS.items():
    if _break.__name__ == os.environ.get("CAISSON_TEST_BROKEN") and _argument in _STARTED_AS:
        _break()
