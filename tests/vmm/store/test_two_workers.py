"""Two real vmms that have nothing in common but a bucket."""

import io
import os
import secrets
import shutil
import signal
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1 import builder_pb2, builder_pb2_grpc
from caisson_proto.vmm.v1.machine_pb2 import MACHINE_STATE_RUNNING, MachineRef
from caisson_vmm.host import served
from caisson_vmm.store.pieces import chunks_in
from tests.support.installation import PATIENCE, Installation, wait_for
from tests.support.size import only_full
from tests.support.worker import WORKER_SETTINGS, Worker, typed_errors

pytestmark = pytest.mark.vm


@pytest.fixture(scope="module")
def table(seaweedfs):
    return seaweedfs.settings()


@pytest.fixture(scope="module")
def workers(seaweedfs, table):
    """The second has no base, so all that it runs comes from the bucket."""
    with ExitStack() as stack:
        settings = WORKER_SETTINGS | {"store": table}
        pair = []
        for seeded in (True, False):
            installation = Installation(settings, env=seaweedfs.env, seeded=seeded)
            stack.enter_context(installation)
            # The seed brings a local store, which a worker with a bucket must never make.
            shutil.rmtree(installation.home.path / "store", ignore_errors=True)
            pair.append(stack.enter_context(Worker(installation)))
        yield pair


def new_id():
    return secrets.token_hex(8)


def new_volume(worker):
    revision = new_id()
    worker.call("FormatVolume", revision_id=revision, size_mib=16)
    return revision


def refusal(call, *arguments, **fields):
    with pytest.raises(CaissonError) as refused:
        call(*arguments, **fields)
    return refused.value.reason


def test_a_sandbox_suspended_on_one_worker_resumes_on_the_other_and_comes_back(workers):
    first, second = workers
    with first.machine() as ref:
        first.run(ref, "echo memory >/dev/shm/m; echo disk >~/d; setsid sleep 999 >~/log 2>&1 &")
        snapshot = first.snapshot(ref, leave_paused=True)
    with second.machine(snapshot_id=snapshot) as ref:
        script = "cat /dev/shm/m ~/d; grep -lx sleep /proc/[0-9]*/comm | wc -l"
        assert second.run(ref, script).stdout.split() == ["memory", "disk", "1"]
        second.run(ref, "echo moved >> /dev/shm/m")
        snapshot = second.snapshot(ref)
    with first.machine(snapshot_id=snapshot) as ref:
        assert first.run(ref, "cat /dev/shm/m").stdout.split() == ["memory", "moved"]
    assert not any((worker.home.path / "store").exists() for worker in workers)


def test_a_volume_goes_from_worker_to_worker(workers):
    first, second = workers
    with first.machine() as ref:
        blank = first.snapshot(ref)
    empty, written = new_volume(second), new_id()
    ref = first.start(volumes=[{"path": "/v", "revision_id": empty}])
    first.run(ref, "echo carried > /v/f")
    ended = first.call("DestroyMachine", machine=ref, volume_revisions={"/v": written})
    assert ended.volumes_stored
    with second.machine(snapshot_id=blank, volumes=[{"path": "/v", "revision_id": written}]) as ref:
        assert second.run(ref, "cat /v/f").stdout == "carried\n"
    # The first still has its chunks, but only the bucket says what exists.
    second.call("DeleteObjects", object_ids=[written])
    volumes = [{"path": "/v", "revision_id": written}]
    assert refusal(first.start, volumes=volumes) == Reason.SNAPSHOT_CORRUPT


def build(worker, ref, recipe):
    """Gives the template's name, and the log."""
    request = builder_pb2.RunBuildRequest(machine=ref, scope="s", recipe=recipe, object_id=new_id())
    with grpc.insecure_channel(worker.home.socket("vmm")) as channel, typed_errors():
        replies = builder_pb2_grpc.BuilderServiceStub(channel).RunBuild(request, timeout=PATIENCE)
        return f"@{request.object_id}", str(list(replies))


def upload(worker, name, content):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        entry = tarfile.TarInfo(name)
        entry.size = len(content)
        tar.addfile(entry, io.BytesIO(content))
    part = builder_pb2.StoreUploadRequest(scope="s", name=name, data=archive.getvalue(), last=True)
    with grpc.insecure_channel(worker.home.socket("vmm")) as channel, typed_errors():
        builder_pb2_grpc.BuilderServiceStub(channel).StoreUpload(iter([part]), timeout=PATIENCE)


@only_full
def test_uploads_the_build_cache_and_templates_are_shared(workers):
    first, second = workers
    upload(second, "note", b"uploaded")
    recipe = {"template": "base", "steps": [{"copy": {"upload": "note", "destination": "/opt/"}}]}
    with first.machine() as ref:
        template, log = build(first, ref, recipe)
    assert "Taken from the cache" not in log
    # The second has no such sandbox, so any step that it had to run would fail.
    _, log = build(second, MachineRef(sandbox_id=new_id(), epoch=1), recipe)
    assert log.count("Taken from the cache") == 2
    second.prepare(template)
    with second.machine(template=template) as ref:
        assert second.run(ref, "cat /opt/note").stdout == "uploaded"


@only_full
def test_a_store_that_is_away_refuses_and_stops_nothing(workers, seaweedfs):
    first, second = workers
    volume, written = new_volume(first), {"/v": new_id()}
    ref = first.start(volumes=[{"path": "/v", "revision_id": volume}])
    first.run(ref, "echo safe > /v/f")
    earlier = first.snapshot(ref)
    rollback = MachineRef(sandbox_id=ref.sandbox_id, epoch=2)
    with ThreadPoolExecutor() as threads, ExitStack() as outage:
        with first.installation.failpoint("vmm.snapshot.captured") as point:
            suspending = threads.submit(refusal, first.snapshot, ref, leave_paused=True)
            point.wait()
            outage.enter_context(seaweedfs.stopped())
        refusals = [
            suspending,
            threads.submit(refusal, first.snapshot, ref),
            threads.submit(refusal, first.start, rollback, snapshot_id=earlier),
            threads.submit(
                refusal, first.call, "DestroyMachine", machine=ref, volume_revisions=written
            ),
            threads.submit(refusal, new_volume, second),
        ]
        assert {each.result() for each in refusals} == {Reason.STORE_UNAVAILABLE}
        first.installation.kill("vmm")
        first.installation.wait_ready("vmm")
        assert first.status(ref).state == MACHINE_STATE_RUNNING
        assert first.run(ref, "cat /v/f").stdout == "safe\n"
        with first.machine() as new:
            first.run(new, "true")
        # Whether an earlier call stored the volumes of a VM that is gone is not yet known.
        unknown = refusal(first.call, "DestroyMachine", machine=new, volume_revisions=written)
        assert unknown == Reason.UNAVAILABLE
    snapshot = first.snapshot(ref, leave_paused=True)
    first.call("DestroyMachine", machine=ref)
    with second.machine(snapshot_id=snapshot) as ref:
        assert second.run(ref, "cat /v/f").stdout == "safe\n"


def missing_chunks(worker):
    state = worker.home.state("vmm")
    records = map(served.read_record, (state / served.SERVED).iterdir())
    needed = chunks_in(*(file for each in records for file in (each.content, each.base)))
    return {name.hex() for name in needed} - {path.name for path in state.glob("cache/*/*")}


@only_full
@pytest.mark.parametrize("folder", ["/var/tmp", "/dev/shm"], ids=["disk", "memory"])
def test_a_guest_waits_for_a_missing_page_through_every_kill(workers, seaweedfs, folder):
    first, second = workers
    installation, check = second.installation, f"md5sum < {folder}/f"
    uncached = f"sync; echo 3 > /proc/sys/vm/drop_caches; {check}"
    with first.machine() as ref:
        first.run(ref, f"for f in f unread; do head -c 30M /dev/urandom > {folder}/$f; done")
        expected = first.run(ref, uncached, user="root").stdout
        snapshot = first.snapshot(ref)
    with ExitStack() as stack:
        held_back = stack.enter_context(installation.failpoint("vmm.fetch.rest"))
        ref = stack.enter_context(second.machine(snapshot_id=snapshot))
        second.run(ref, "md5sum < /dev/null; sleep 0")
        second.detach(ref, f"until [ -e /tmp/go ]; do sleep 1; done; {check} > /tmp/sum", 0)
        # Only a pin keeps its chunks now.
        first.call("DeleteObjects", object_ids=[snapshot])
        second.run(ref, "(sleep 2; touch /tmp/go) >/dev/null 2>&1 &")
        with seaweedfs.stopped():
            wait_for(lambda: "does not answer" in second.status(ref).waits_for_store, "a wait")
            assert refusal(second.call, "PauseMachine", machine=ref) == Reason.STORE_UNAVAILABLE
            vm = second.pid(ref)
            with installation.killed("vmm"), installation.killed("netgw"):
                for pid in installation.pager_pids():
                    if "pager" in Path(f"/proc/{pid}/cmdline").read_text():
                        os.kill(pid, signal.SIGKILL)
                held_back.arm()
            wait_for(lambda: second.status(ref).waits_for_store, "the wait to be known again")
        wait_for(lambda: not second.status(ref).waits_for_store, "the wait's end")
        read = "until [ -s /tmp/sum ]; do sleep 1; done; cat /tmp/sum"
        assert (second.run(ref, read).stdout, second.pid(ref)) == (expected, vm)

        assert missing_chunks(second)
        held_back.release()
        wait_for(lambda: not missing_chunks(second), "the rest")
        with seaweedfs.stopped():
            script = f"cat {folder}/unread > /dev/null && {uncached}"
            assert second.run(ref, script, user="root").stdout == expected
        assert "I/O error" not in second.run(ref, "dmesg", user="root").stdout


def test_a_sandbox_runs_on_while_its_snapshot_waits_for_the_bucket(workers, seaweedfs, table):
    first, _ = workers
    with first.machine() as ref, ThreadPoolExecutor() as threads:
        with ExitStack() as outage:
            with first.installation.failpoint("vmm.snapshot.captured") as point:
                taking = threads.submit(first.snapshot, ref)
                point.wait()
                outage.enter_context(seaweedfs.frozen())
            first.run(ref, "true")
            assert not taking.done()
        assert seaweedfs.bucket(table).exists(f"objects/{taking.result()}")
