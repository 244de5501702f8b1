"""Removes every VM of an installation whose vmm is not running."""

import asyncio
import shutil
from pathlib import Path

from caisson_lib.settings import Settings
from caisson_proto.vmm.v1.machine_pb2 import MACHINE_STATE_STARTING
from caisson_vmm.host.cgroups import kill_members, remove_cgroups, remove_parents
from caisson_vmm.host.delegation import ROOT, VMS
from caisson_vmm.host.layout import machines_folder, read_record, unpacked_folder
from caisson_vmm.serving.process import cgroups_of


def remove_all(settings: Settings) -> None:
    """Ends the VMs and removes their cgroups. The disks of a sandbox stay: the next vmm reports it
    lost, and its files can still be had by a cold resume."""
    records = {folder: read_record(folder) for folder in machines_folder(settings.home).glob("*")}
    # All at once: a VM must not outlive its files' mount, and may not exit while nothing answers.
    for cgroup in (path for each in records.values() if each for path in each.cgroups[:1]):
        kill_members(Path(cgroup))
    pager = cgroups_of(settings.home)
    asyncio.run(remove_cgroups(pager))
    remove_parents([cgroup.parent for cgroup in pager])
    for folder, record in records.items():
        if record:
            cgroups = [*map(Path, record.cgroups)]
            asyncio.run(remove_cgroups(cgroups))
            remove_parents([cgroup.parent for cgroup in cgroups])
        if not record or record.state == MACHINE_STATE_STARTING:
            shutil.rmtree(folder)
    remove_parents([ROOT / VMS])
    shutil.rmtree(unpacked_folder(settings.home), ignore_errors=True)
