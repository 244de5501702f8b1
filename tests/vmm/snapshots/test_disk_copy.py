"""The copy to a new disk, on a worker whose own disk fills. The VM is played here."""

import asyncio
from unittest.mock import AsyncMock, MagicMock

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, StoredFile
from caisson_vmm.model.errors import disk_full
from caisson_vmm.snapshots import disk_copy


async def test_a_copy_ends_before_it_takes_the_reserve_of_the_workers_disk(monkeypatch, tmp_path):
    machines = MagicMock()
    machines.starting.return_value.__aenter__.return_value = AsyncMock()

    async def copying(*_):
        machines.require_disk_space.side_effect = disk_full("start a sandbox")
        await asyncio.Event().wait()

    monkeypatch.setattr(disk_copy, "run_to_end", copying)
    with pytest.raises(CaissonError, match="copy the files") as raised:
        async with asyncio.timeout(30):
            await disk_copy.copy_files(machines, AsyncMock(), StoredFile(), MachineSpec(), tmp_path)
    assert raised.value.reason == Reason.DISK_FULL
