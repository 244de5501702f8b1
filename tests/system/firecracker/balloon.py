"""Memory goes back to the host under Firecracker too."""

import subprocess

import pytest

from tests.support.emulated_host.tree import STORED_IMAGES
from tests.support.worker import Worker
from tests.vmm.drivers.test_balloon import *  # noqa: F403
from tests.vmm.drivers.test_balloon import IDLE_SECONDS, ROOMY


def drop_cache_after(installation, seconds):
    installation.configure({"vmm": {"drop_cache_seconds": seconds}})
    installation.kill("vmm")
    installation.wait_ready("vmm")


@pytest.fixture(scope="module")
def worker(installation):
    usual = installation.settings.vmm.drop_cache_seconds
    with Worker(installation) as worker:
        drop_cache_after(installation, IDLE_SECONDS)
        worker.prepare(shape=ROOMY)
        if STORED_IMAGES.exists():
            subprocess.run(["cp", "-rlfT", STORED_IMAGES, worker.home.path / "store"], check=True)
        yield worker
        drop_cache_after(installation, usual)


# Firecracker cannot reset a balloon, so a program cannot take it over from the guest's driver.
del test_a_guest_that_gives_away_pages_in_use_harms_only_itself  # noqa: F821
