"""Runs a command and a file call, which leaves warm caches and no other trace."""

import os
from contextlib import suppress

from caisson_guest.model.errors import AgentError
from caisson_guest.rpc.threads import BlockingCall
from caisson_guest.services.files import content, metadata, writing
from caisson_guest.services.processes import spawn
from caisson_guest.services.processes.table import ProcessTable
from caisson_guest.system import accounts
from caisson_proto.api.v1 import file_pb2, process_pb2

# In memory, since whatever is written to the disk is copied for each sandbox.
_FILE = "/dev/shm/.caisson-prime"


async def warm_up(table: ProcessTable, call: BlockingCall, for_base: bool) -> None:
    # A template may lack a program or the default user, and is then merely not warmed up.
    with suppress(AgentError, OSError):
        await call.run(_use_file)
        # By its name alone, so that the search of PATH is warmed up too.
        await _run(table, os.path.basename(spawn.shell()), "-c", "/bin/echo; true")
        # A program with no shell, which takes other paths. Last, so that the caches hold them.
        await _run(table, *(("python3", "-B", "-c", "") if for_base else ("cat",)))


async def _run(table: ProcessTable, *argv: str) -> None:
    process = await table.start(process_pb2.Command(argv=argv))
    async for event in process.events(0):
        process_pb2.StartProcessResponse(event=event).SerializeToString()
    table.forget(process)


def _use_file() -> None:
    names = accounts.current()
    with accounts.acting_as(names.find("")):
        writing.write(_FILE, writing.Upload(file_pb2.WriteFileRequest(), [b"\n"]))
        try:
            metadata.describe(_FILE, os.lstat(_FILE), names)
            b"".join(content.read(_FILE))
        finally:
            os.unlink(_FILE)
