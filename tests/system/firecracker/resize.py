"""Resizes on Firecracker. See `whole_product.py` for how it is run."""

import pytest

from caisson import Client, Sandbox
from tests.system.lifecycle import resizing


@pytest.fixture
def box(installation):
    installation.wait_ready()
    with (
        Client(installation.url, installation.api_key) as client,
        Sandbox.create(client=client, checkpoint_every=0) as box,
    ):
        assert box.info.driver == "firecracker"
        yield box


def test_a_full_disk_grows_while_it_runs_and_stays_grown(installation, box):
    resizing.grows_while_it_runs(installation, box)


def test_a_cold_resize_keeps_every_kind_of_file_on_a_smaller_disk(installation, box):
    resizing.boots_in_another_shape(installation, box)
