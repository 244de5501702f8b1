"""One installation serves every test here, since in the emulated host a start takes minutes."""

import os

import pytest

from caisson_host.trial.certificates import Authority
from tests.support.installation import Installation
from tests.support.worker import SHAPE
from tests.system.firecracker.origin import HOST


@pytest.fixture(autouse=True)
def _marked(needs_firecracker):
    """Gives every test here its marker."""


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"), "origin")


@pytest.fixture(scope="session")
def installation(authority, needs_vm):
    # As a setting, which a test can change.
    programs = "CAISSON_VMM_FIRECRACKER_DIR"
    settings = {
        "vmm": {"firecracker_dir": os.environ.get(programs, "")},
        "scheduler": {
            "pool_size": 1,
            "default_memory_mib": SHAPE.memory_mib,
            "default_disk_mib": SHAPE.disk_mib,
            "reconcile_seconds": 8,
        },
        "netgw": {
            "hosts": {HOST: "127.0.0.1"},
            "allow_private": ["127.0.0.1/32"],
            "resolvers": ["127.0.0.1"],
            "upstream_ca": authority.root,
            "spare_namespaces": 0,
        },
    }
    with Installation(settings, env={programs: ""}, seeded=False) as shared:
        yield shared
        print(shared.complaints())
