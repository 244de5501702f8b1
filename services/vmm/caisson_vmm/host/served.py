"""Files that the pager serves, as they are on the worker's disk.

In a VM's folder such a file is a symbolic link into the pager's mount, and folders share it by hard
links to that link. The vmm never follows one: were the pager killed meanwhile, the vmm could not
exit. It works on `served/ID`, which has the files named below.
"""

import os
import secrets
from pathlib import Path

from caisson_lib.base.files import sync_path
from caisson_proto.vmm.v1.storage_pb2 import ServedFile
from caisson_vmm.host.boot import boot_id
from caisson_vmm.host.sparse import data_ranges, write_all
from caisson_vmm.model.pages import PAGE, Pages, pages_marked, ranges_of, union

FORMAT_VERSION = 1
# In the vmm's state folder.
MOUNT = "mount"
SERVED = "served"
PAGER = "pager"
# Where the pager asks the vmm for chunks.
SOCKET = f"{PAGER}/socket"

# The link. The file is in use while the link has another name.
LINK = "link"
RECORD = "record"
# The content, wherever the record has no piece or the page is marked as own.
DATA = "data"
# The segments that were read so soon after it was first opened, in order, as 32-bit numbers.
TOUCHED = "touched"
RECORDING_SECONDS = 10
# A drive's marks have a byte for each page. Its own pages are those that have ever been written.
OWN_PREFIX = "own-"
# The own pages as of the guest's last flush. After a power cut, the others' data may be missing.
DURABLE = "durable"
# The pages that were written since the vmm last took these marks.
CHANGED = "changed"
# How many bytes were written, as a 64-bit number.
WRITTEN = "written"
# The bytes and the requests that this pager has served, read or written, as two such numbers.
TRAFFIC = "traffic"

_TARGET = f"../../{MOUNT}/"


def own_name() -> str:
    return OWN_PREFIX + boot_id()


def new_id() -> str:
    """It is the inode's number too. A jailed VMM cannot list the mount, or guess another's."""
    return str(secrets.randbits(62) | 1 << 62)


def make_link(path: Path, file_id: str) -> None:
    path.symlink_to(_TARGET + file_id)


def id_of(path: Path) -> str | None:
    """None unless it is a served file."""
    try:
        target = os.readlink(path)
    except OSError:
        return None
    return target.removeprefix(_TARGET) if target.startswith(_TARGET) else None


def folder_of(path: Path) -> Path | None:
    return path.parents[2] / SERVED / file_id if (file_id := id_of(path)) else None


def backing(path: Path) -> Path:
    """The plain file that has a file's size, and all that was written to it."""
    return folder / DATA if (folder := folder_of(path)) else path


def read_record(folder: Path) -> ServedFile:
    return ServedFile.FromString((folder / RECORD).read_bytes())


def sync(path: Path) -> None:
    """Of a plain file or a served one."""
    if not (folder := folder_of(path)):
        sync_path(path)
        return
    for each in (folder / RECORD, folder / DATA, folder, folder.parent):
        sync_path(each)


def read_marks(path: Path) -> Pages:
    with open(path, "rb", 0) as file:
        runs = list(data_ranges(descriptor := file.fileno()))
        return union(*(pages_marked(os.pread(descriptor, b - a, a), a) for a, b in runs))


def write_marks(path: Path, pages: Pages, mark: bytes) -> None:
    with open(path, "r+b", 0) as file:
        for start, end in ranges_of(pages):
            write_all(file.fileno(), mark * ((end - start) // PAGE), start // PAGE)
