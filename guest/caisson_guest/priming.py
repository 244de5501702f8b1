"""A rehearsal of a command and a file call. It leaves warm caches, and no other trace."""

import os
from contextlib import suppress

from caisson_guest import accounts
from caisson_guest.errors import AgentError
from caisson_guest.files import content, description
from caisson_guest.processes.table import ProcessTable
from caisson_guest.threads import BlockingCall
from caisson_proto.api.v1 import process_pb2

# In memory, since whatever is written to the disk is copied for each sandbox.
_FILE = "/dev/shm/.caisson-prime"


async def prime(table: ProcessTable, call: BlockingCall) -> None:
    # A template may lack a shell or the default user, and is then merely not primed.
    with suppress(AgentError, OSError):
        await call.run(_use_file)
        # Last, so that its code is what the caches hold.
        await _run_command(table)


async def _run_command(table: ProcessTable) -> None:
    shell = "bash" if os.path.exists("/bin/bash") else "sh"
    process = await table.start(process_pb2.Command(argv=[shell, "-c", "/bin/echo; true"]))
    async for event in process.events(0):
        process_pb2.StartProcessResponse(event=event).SerializeToString()
    table.forget(process)


def _use_file() -> None:
    names = accounts.current()
    with accounts.acting_as(names.find("")):
        with content.overwriting(_FILE, None) as file:
            file.write(b"\n")
        try:
            description.describe(_FILE, os.lstat(_FILE), names)
            b"".join(content.read(_FILE))
        finally:
            os.unlink(_FILE)
