"""The suite that every driver must pass, on this folder's installation."""

import subprocess

import pytest

from tests.integration.vmm.test_driver_contract import *  # noqa: F403
from tests.support.emulated_host.tree import STORED_IMAGES


@pytest.fixture(scope="module", autouse=True)
def stored_images(worker):
    """Only once there is a base, or the sweep would take them."""
    if STORED_IMAGES.exists():
        subprocess.run(["cp", "-rlfT", STORED_IMAGES, worker.home.path / "store"], check=True)
