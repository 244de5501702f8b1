"""What `caisson up` and `caisson doctor` say of lost sandboxes, as after a power cut."""

import time
from collections.abc import Iterator

import grpc

from caisson_host.installation import health
from caisson_host.model.findings import Finding
from caisson_lib.base.home import Home
from caisson_lib.model.labels import OWN_LABELS
from caisson_proto.api.v1 import sandbox_pb2 as pb
from caisson_proto.api.v1.sandbox_pb2_grpc import SandboxServiceStub
from caisson_proto.vmm.v1.machine_pb2 import MACHINE_STATE_LOST, ListMachinesRequest
from caisson_proto.vmm.v1.machine_pb2_grpc import MachineServiceStub

_STATES = (pb.SANDBOX_STATE_RUNNING, pb.SANDBOX_STATE_PAUSED, pb.SANDBOX_STATE_LOST)
_SETTLE_SECONDS = 30.0
_MOST_NAMED = 20


def lost_findings(home: Home) -> Iterator[Finding]:
    try:
        ids = _lost(home)
    except grpc.RpcError:
        yield Finding("sandboxes", "warning", "cannot be listed", "Run `caisson ls`.")
        return
    if not ids:
        yield Finding("sandboxes", "ok", "none is lost")
        return
    more = f" and {len(ids) - _MOST_NAMED} more" * (len(ids) > _MOST_NAMED)
    yield Finding(
        "sandboxes",
        "warning",
        f"{len(ids)} lost: {', '.join(ids[:_MOST_NAMED])}{more}",
        "`caisson resume --lost` boots them all from their disks.",
    )


def _lost(home: Home) -> list[str]:
    """Waits until the records show it, since just after a start they still say `running`."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        sandboxes = [*_sandboxes(home)]
        alive = _alive(home)
        gone = [s for s in sandboxes if s.state == pb.SANDBOX_STATE_LOST or s.id not in alive]
        if all(s.state == pb.SANDBOX_STATE_LOST for s in gone) or time.monotonic() > deadline:
            return [sandbox.id for sandbox in gone if not sandbox.recovering]
        time.sleep(0.3)


def _sandboxes(home: Home) -> Iterator[pb.Sandbox]:
    request = pb.ListSandboxesRequest(states=_STATES, page_size=1000, oldest_first=True)
    with health.connect(home, "scheduler") as channel:
        while True:
            page = SandboxServiceStub(channel).ListSandboxes(
                request, timeout=health.TIMEOUT_SECONDS, metadata=health.AS_READER
            )
            yield from (each for each in page.sandboxes if OWN_LABELS.isdisjoint(each.labels))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


def _alive(home: Home) -> set[str]:
    with health.connect(home, "vmm") as channel:
        listed = MachineServiceStub(channel).ListMachines(
            ListMachinesRequest(), timeout=health.TIMEOUT_SECONDS
        )
    return {each.machine.sandbox_id for each in listed.machines if each.state != MACHINE_STATE_LOST}
