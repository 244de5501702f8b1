"""Named points at which a test can stop a service, to kill it or another at exactly that step.

They do nothing unless CAISSON_TEST_FAILPOINTS names a folder. A file `NAME` in it arms a point. The
service then renames it `NAME.reached`, and waits until that is removed.
"""

import asyncio
import os
from pathlib import Path

FAILPOINTS = os.environ.get("CAISSON_TEST_FAILPOINTS")


async def failpoint(name: str) -> None:
    if not FAILPOINTS:
        return
    reached = Path(FAILPOINTS, f"{name}.reached")
    try:
        Path(FAILPOINTS, name).rename(reached)
    except FileNotFoundError:
        return
    while reached.exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
