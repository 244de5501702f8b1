"""The files of a VM. A base, a cached snapshot and a machine all use these names."""

import shutil
from pathlib import Path

from google.protobuf.message import DecodeError

from caisson_lib.base.home import Home
from caisson_proto.vmm.v1.storage_pb2 import MachineRecord
from caisson_vmm.model.volumes import MAX_VOLUMES

# Immutable and shared, by hard link.
KERNEL = "kernel"
INITRD = "initrd"
AGENT = "agent"
TEMPLATE = "template"
# The memory of the base snapshot that the VM descends from. A cold-booted VM has none.
BASE_MEMORY = "base-memory"
# What the VM maps privately: base memory, with any snapshot's changes laid over it.
MEMORY = "memory"
# The VMM's own record of CPUs and devices.
STATE = "state"

# Writable, so each machine has its own copy.
DISK = "disk"
VOLUMES = tuple(f"volume{slot}" for slot in range(MAX_VOLUMES))
EMPTY_VOLUME_BYTES = 1 << 20

WRITABLE = (DISK, *VOLUMES)
# In the order that the guest sees them, from vda.
DRIVES = (AGENT, TEMPLATE, *WRITABLE)

RECORD = "record"
# From 2 on, a file may be one that the pager serves.
FORMAT_VERSION = 2


def machines_folder(home: Home) -> Path:
    return home.state("vmm") / "machines"


def unpacked_folder(home: Home) -> Path:
    return home.state("vmm") / "unpacked"


def cache_folder(home: Home) -> Path:
    return home.state("vmm") / "cache"


def emptied(folder: Path) -> Path:
    """The folder itself stays, since a full disk may have no space for a new one."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
    return folder


def read_record(folder: Path) -> MachineRecord | None:
    try:
        record = MachineRecord.FromString((folder / RECORD).read_bytes())
    except (FileNotFoundError, DecodeError):
        return None
    if record.format_version > FORMAT_VERSION:
        raise SystemExit(
            f"The machine in {folder} has format {record.format_version}, which is newer than "
            "this release of Caisson. Upgrade Caisson."
        )
    return record if record.format_version else None
