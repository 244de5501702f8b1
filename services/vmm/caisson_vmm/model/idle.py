"""What counts as use of a sandbox: its calls and its CPU. netgw adds outbound traffic."""

from enum import Enum, auto

from caisson_lib.model.idle import REPLY_TIMEOUT_SECONDS
from caisson_proto.guest.v1.agent_pb2 import PingResponse

# Of one CPU. A server that polls stays well below it, also under emulation.
BUSY_PERMILLE = 50
# For the whole guest, whose figure is coarser and has the agent's and the kernel's work in it.
_GUEST_BUSY_PERMILLE = 500
# How long a client's last data on a port may be waiting for an answer: see `after_client`.
FIRST_REQUEST_SECONDS, WAKING_SECONDS = 3600, 30


class CallKind(Enum):
    # A file call, a cell, or anything else with one answer.
    REQUEST = auto()
    # A caller waits for a command's end, or for a server's answer on a port.
    WAIT = auto()
    # Someone is at a terminal, or may wait on a port. What they send next wakes the sandbox.
    INTERACTIVE = auto()
    # A watch, a follower of a log, or a connection to a port that has had its answer.
    PASSIVE = auto()


def after_client(answered: bool, paused: bool) -> tuple[CallKind, float]:
    """What a connection to a port is once its client has sent data, and for how long.

    After the first answer, data may be a request or only a reply, such as a WebSocket's pong.
    """
    if not answered:
        return CallKind.WAIT, FIRST_REQUEST_SECONDS
    if paused:
        return CallKind.WAIT, WAKING_SECONDS
    return CallKind.INTERACTIVE, REPLY_TIMEOUT_SECONDS


def is_working(answer: PingResponse, cpus: int) -> bool:
    """An older agent knows only the whole guest's share, of all its CPUs."""
    whole = answer.cpu_permille * cpus
    if not answer.HasField("commands_cpu_permille"):
        return whole >= BUSY_PERMILLE
    return answer.commands_cpu_permille >= BUSY_PERMILLE or whole >= _GUEST_BUSY_PERMILLE


def idle_seconds(
    now: float, used_at: float, measured_at: float, *, running: bool, in_use: bool
) -> float:
    """A running guest may have begun to work since its CPU was last measured."""
    if not running:
        return now - used_at
    return 0 if in_use else max(measured_at - used_at, 0)
