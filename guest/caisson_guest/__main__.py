"""The guest's first process."""

import os
import sys

if os.getpid() != 1:
    sys.exit("caisson_guest rearranges the system that it runs on. It runs only as a VM's init.")

# asyncio would load OpenSSL, which is of no use here and would be locked in memory.
sys.modules["ssl"] = None  # type: ignore[assignment]

from caisson_guest.boot import boot  # noqa: E402

boot()
