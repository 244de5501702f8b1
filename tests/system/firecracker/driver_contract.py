"""The suite that every driver must pass, on this folder's installation."""

import subprocess

import pytest

from tests.support.emulated_host.tree import STORED_IMAGES
from tests.support.size import size
from tests.vmm.drivers.test_driver_contract import *  # noqa: F403


@pytest.fixture(scope="module", autouse=True)
def stored_images(worker):
    """Only once there is a base, or the sweep would take them."""
    if STORED_IMAGES.exists():
        subprocess.run(["cp", "-rlfT", STORED_IMAGES, worker.home.path / "store"], check=True)


if size(usual=True, full=False):
    del test_a_volume_and_a_cold_start_keep_files  # noqa: F821

# It is slow in the emulated host, so `disk_space.py` has it.
del test_deleted_files_give_their_space_back_and_are_not_stored  # noqa: F821
