"""A snapshot keeps alive all that it needs."""

import shutil

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from tests.support.installation import Installation, wait_for
from tests.support.worker import WORKER_SETTINGS, Worker

pytestmark = pytest.mark.vm


def test_a_snapshot_resumes_when_every_image_but_the_stores_is_gone(tmp_path):
    with Installation(WORKER_SETTINGS) as installation, Worker(installation) as worker:
        # The seed's images, which the snapshot is to store by itself.
        for image in (worker.home.path / "store/v1/objects").iterdir():
            image.unlink(missing_ok=True)
        with worker.machine() as ref:
            worker.run(ref, "echo kept > /dev/shm/memory")
            snapshot = worker.snapshot(ref)
        # An empty cache outdates the base, just as a new agent or a rebuilt template does.
        worker.installation.configure({"vmm": {"cache_dir": tmp_path}})
        worker.installation.kill("vmm")
        worker.installation.wait_ready("vmm")
        with pytest.raises(CaissonError) as outdated:
            worker.start()
        assert outdated.value.reason == Reason.TEMPLATE_NOT_READY
        shutil.rmtree(worker.home.state("vmm") / "bases", ignore_errors=True)
        # Deleting anything starts a collection, which must spare the snapshot's images.
        worker.call("FormatVolume", revision_id="passing", size_mib=16)
        chunks = worker.home.path / "store/v1/chunks"
        before = len(list(chunks.glob("*/*")))
        worker.call("DeleteObjects", object_ids=["passing"])
        wait_for(lambda: len(list(chunks.glob("*/*"))) < before, "the collection")

        with worker.machine(snapshot_id=snapshot) as ref:
            script = "cat /dev/shm/memory; git --version"
            assert worker.run(ref, script).stdout.startswith("kept\ngit version")
