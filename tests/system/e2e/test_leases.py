"""A program that is killed inside its blocks."""

import subprocess
import sys
import time

from caisson import Sandbox
from tests.support.installation import wait_for

LEASE = 6
PROGRAM = f"""
import asyncio, time
from caisson import AsyncSandbox, Sandbox
from caisson._sync import lease_renewal

lease_renewal.LEASE_SECONDS = {LEASE}

async def block_the_loop(*others):
    async with await AsyncSandbox.create() as box:
        print(box.id, *(each.id for each in others), flush=True)
        time.sleep(600)

with Sandbox.create() as box:
    entered, kept = box.fork(2)
    with entered:
        box.pause()
        asyncio.run(block_the_loop(box, entered, kept))
"""


def test_its_sandboxes_end_when_it_does_and_no_sooner(installation):
    argv = [sys.executable, "-c", PROGRAM]
    with subprocess.Popen(argv, env=installation.env, stdout=subprocess.PIPE, text=True) as child:
        try:
            *held, kept = map(Sandbox.connect, child.stdout.readline().split())
            time.sleep(LEASE + 3)
            assert [box.refresh().state for box in held] == ["running", "paused", "running"]
        finally:
            child.kill()
    wait_for(lambda: {box.refresh().state for box in held} == {"deleted"}, "the leases to lapse")
    assert "lease" in held[0].info.state_reason
    with kept:
        pass
    assert kept.refresh().state == "running"
    kept.delete()
