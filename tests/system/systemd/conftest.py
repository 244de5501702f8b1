"""`python -m tests.support.systemd_host` runs these tests. They go on from each other.

The files' names keep them from a plain `pytest`, since they need that host.
"""

import os
from pathlib import Path

import pytest

from tests.support.systemd_host.machine import TESTS_PORT
from tests.support.systemd_host.shell import FOLDER_VARIABLE, Shell


@pytest.fixture(scope="session")
def booted(needs_systemd):
    shell = Shell(Path(os.environ[FOLDER_VARIABLE], TESTS_PORT))
    shell.attempt("systemctl is-system-running --wait; udevadm settle")
    return shell


@pytest.fixture
def host(booted, request):
    yield booted
    if request.session.testsfailed:
        logs = "journalctl -b -n 60 -u 'caisson*'; tail -n 15 /var/lib/caisson/logs/*.log"
        print(booted.attempt(logs, seconds=120)[1])
