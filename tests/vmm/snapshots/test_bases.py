"""Bases and snapshots on a host whose VMM fails restores, as a wrapper around the real one does."""

import os
import shutil

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_vmm.drivers.detect import kvm_problem
from caisson_vmm.drivers.qemu import PROGRAM
from caisson_vmm.store import manifests
from tests.support.installation import Installation, wait_for
from tests.support.size import only_full
from tests.support.worker import Worker

pytestmark = pytest.mark.vm

WRAPPER = """#!/bin/sh
case "$*" in *-incoming*)
    for failure in {failures}/*; do
        /bin/rm "$failure" 2>/dev/null && echo "no restores today" && exit 1
    done
esac
exec {real} "$@"
"""


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return tmp_path_factory.mktemp("failures")


@pytest.fixture(scope="module")
def worker(tmp_path_factory, failures):
    programs = tmp_path_factory.mktemp("programs")
    (programs / PROGRAM).write_text(WRAPPER.format(failures=failures, real=shutil.which(PROGRAM)))
    (programs / PROGRAM).chmod(0o755)
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "CAISSON_VMM_DRIVER": "qemu"}
    with Installation(env=env, seeded=False) as installation, Worker(installation) as worker:
        yield worker


@pytest.fixture
def base(worker):
    worker.prepare()
    (folder,) = bases(worker)
    return folder


@pytest.fixture
def fail_restores(failures):
    yield lambda count: [(failures / str(number)).touch() for number in range(count)]
    assert not list(failures.iterdir())


def bases(worker):
    return list((worker.home.state("vmm") / "bases").iterdir())


def refusal(attempt, **fields):
    with pytest.raises(CaissonError) as refused:
        attempt(**fields)
    return refused.value


def test_a_base_that_does_not_restore_is_never_ready(worker, fail_restores):
    fail_restores(2)
    error = refusal(worker.prepare)
    assert error.reason == Reason.TEMPLATE_BUILD_FAILED
    assert "cannot restore" in error.message and "no restores today" in error.message
    assert not bases(worker)


def test_a_start_that_fails_once_is_tried_again(worker, base, fail_restores):
    fail_restores(1)
    with worker.machine() as ref:
        assert worker.run(ref, "echo up").stdout == "up\n"


def test_a_program_that_only_prints_a_shutdown_ends_nothing(worker, base):
    with worker.machine() as ref:
        worker.run(ref, "echo '[ 1.0] reboot: Power down' > /dev/console; sleep 3", user="root")
        assert worker.run(ref, "echo up").stdout == "up\n"


def test_a_snapshot_that_fails_under_another_kernel_is_incompatible(worker, base, fail_restores):
    with worker.machine() as ref:
        snapshot = worker.snapshot(ref)
    fail_restores(2)
    assert refusal(worker.start, snapshot_id=snapshot).reason == Reason.INTERNAL

    objects = worker.home.path / "store/v1/objects"
    manifest = manifests.decode(snapshot, (objects / snapshot).read_bytes(), worker.keys)
    assert os.uname().release.startswith(f"{manifest.spec.platform.kernel}.")
    manifest.spec.platform.kernel = "5.10"
    (objects / "older").write_bytes(
        manifests.encode("older", manifest, worker.keys.for_object("older"))
    )
    fail_restores(2)
    error = refusal(worker.start, snapshot_id="older")
    assert error.reason == Reason.SNAPSHOT_INCOMPATIBLE and "--cold" in error.message
    with worker.machine(snapshot_id="older") as ref:
        assert worker.run(ref, "echo up").stdout == "up\n"


def test_a_base_that_no_longer_restores_is_dropped(worker, base, fail_restores):
    fail_restores(2)
    assert refusal(worker.start).reason == Reason.TEMPLATE_NOT_READY
    wait_for(lambda: not base.exists(), "its files to go")
    assert refusal(worker.start).reason == Reason.TEMPLATE_NOT_READY


@only_full
def test_guests_have_aslr_until_a_setting_makes_their_base_anew(worker):
    def layouts():
        worker.prepare()
        with worker.machine() as ref:
            return len({worker.run(ref, "grep stack /proc/self/maps").stdout for _ in range(3)})

    assert layouts() > 1
    worker.installation.configure({"vmm": {"aslr_in_emulation": False}})
    worker.installation.kill("vmm")
    worker.installation.wait_ready("vmm")
    assert (layouts() == 1) == bool(kvm_problem())
