"""Keeps a machine as a fallback while its successor starts, so that a failed start loses nothing.

Its process is stopped, and its folder and network take another name. Callers hold its lock.
"""

import signal
from contextlib import suppress

from caisson_lib.base.errors import CaissonError
from caisson_proto.netgw.v1.network_pb2 import DeleteNetworkRequest, MoveNetworkRequest
from caisson_vmm.machines.control import LOST
from caisson_vmm.machines.machine import Machine
from caisson_vmm.machines.networks import Networks

_MARK = "-old"


def name_of(machine: Machine) -> str:
    """With the epoch, so that what one machine left behind is never taken for another's."""
    return f"{machine.id}{_MARK}{machine.record.machine.epoch}"


def sandbox_of(name: str) -> str:
    return name.partition(_MARK)[0]


async def keep_as_fallback(machine: Machine, networks: Networks) -> None:
    # By signal, since a rollback is also the way out for a guest that does not answer.
    machine.jail.kill(signal.SIGSTOP)
    _rename_folder(machine, name_of(machine))
    if machine.state == LOST:
        await networks.DeleteNetwork(DeleteNetworkRequest(sandbox_id=machine.id))
        return
    await return_network(machine, networks)  # An earlier attempt may have left it renamed.
    await networks.MoveNetwork(
        MoveNetworkRequest(sandbox_id=machine.id, new_id=name_of(machine), closed=True)
    )


def reinstate(machine: Machine, frozen: bool) -> None:
    """All but the network, which needs netgw."""
    _rename_folder(machine, machine.id)
    if not frozen:
        machine.jail.kill(signal.SIGCONT)


async def return_network(machine: Machine, networks: Networks) -> None:
    """Does nothing unless it was renamed."""
    await networks.MoveNetwork(MoveNetworkRequest(sandbox_id=name_of(machine), new_id=machine.id))


async def discard(machine: Machine, why: CaissonError, networks: Networks) -> None:
    await machine.remove(why)
    with suppress(CaissonError):  # If netgw is away, it is removed later as an orphan.
        await networks.DeleteNetwork(DeleteNetworkRequest(sandbox_id=name_of(machine)))


def _rename_folder(machine: Machine, name: str) -> None:
    if machine.folder.name != name:
        machine.jail.folder = machine.folder.rename(machine.folder.with_name(name))
