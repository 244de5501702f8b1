"""Runs in the vmm's state folder, with the descriptors of `host/fuse.py`.

Its arguments are the cache's path, and how many bytes of each drive may be dirty.
"""

import resource
import sys
from contextlib import suppress
from pathlib import Path

from caisson_vmm.host.fuse import DEVICE, JOURNAL
from caisson_vmm.pager.filesystem import FileSystem
from caisson_vmm.pager.journal import Journal
from caisson_vmm.pager.libfuse import Session

_, most = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
# Every VM waits for this process, so the kernel should kill any of them first.
for score in ("0", "-900"):
    with suppress(PermissionError):
        Path("/proc/self/oom_score_adj").write_text(score)

journal = Journal(DEVICE, JOURNAL)
files = FileSystem(journal, sys.argv[1], int(sys.argv[2]))
journal.start(Session(DEVICE, files.handler_of).process)
while not journal.disconnected.wait(0.5):
    files.close_removed()
    files.publish_traffic()
