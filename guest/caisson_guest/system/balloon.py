"""The balloon device, through which the kernel tells the VMM of the pages that it has freed."""

import os
from contextlib import suppress
from pathlib import Path

from caisson_guest.model import paths

_ORDER = Path("/sys/module/page_reporting/parameters/page_reporting_order")
_DEVICES = Path("/sys/bus/virtio/drivers/virtio_balloon")
# VIRTIO_BALLOON_F_REPORTING, in a file with a digit for each feature.
_REPORTING = 5


def start(order: int) -> None:
    """From now on, free blocks of 2**order pages or more are reported, if the VMM takes them."""
    with suppress(OSError):
        _ORDER.write_text(str(order))
        program = f"{paths.AGENT}/{paths.LOAD_MODULE}"
        os.waitpid(os.posix_spawn(program, [program, "virtio_balloon"], {}), 0)


def reports_free_pages() -> bool:
    return any(path.read_text()[_REPORTING] == "1" for path in _DEVICES.glob("virtio*/features"))
