"""Snapshots, rollbacks, forks and volumes."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from caisson import errors
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.gc.marks import last_report
from tests.support.installation import wait_for
from tests.support.size import size
from tests.system.lifecycle.host import MARK_FILES, each, mark, marks, reaches

DATA = ["/data/mark"]


def test_a_rollback_restores_memory_disk_and_processes(host):
    box = host.create()
    sleeper = box.processes.start("sleep 1000")
    first = mark(box)
    box.snapshot("first")
    second = mark(box)
    box.pause()
    latest = box.snapshot()
    assert (box.refresh().state, box.info.last_snapshot_id) == ("paused", latest.id)
    mark(box)
    sleeper.kill()
    box.rollback()
    assert marks(box) == {second}
    box.suspend()
    box.rollback("first")
    assert marks(box) == {first}
    assert box.run(f"kill -0 {sleeper.pid}").ok


def test_a_lost_sandbox_says_why_and_goes_back_to_its_last_snapshot(host):
    box = host.create()
    written = mark(box)
    box.snapshot()
    mark(box)
    os.kill(host.vm_pid(box), signal.SIGKILL)
    reaches(box, "lost")
    assert "VM ended" in box.info.state_reason
    with pytest.raises(errors.SandboxLostError):
        box.run("true")
    box.rollback()
    assert marks(box) == {written}


def test_a_snapshot_is_a_template_that_outlives_its_sandbox(host, client):
    box = host.create(allow=["example.test"], env={"COLOUR": "blue"})
    written = mark(box)
    box.suspend()
    assert box.snapshot("ready").stored_bytes > 0
    box.delete()
    copy = host.create("ready")
    assert not copy.info.policy.allow
    assert copy.run("echo $COLOUR").stdout == "blue\n"
    client.snapshots.delete("ready")
    copy.suspend()
    assert marks(copy) == {written}


def test_forks_have_the_parents_state_and_their_own_identity_and_entropy(host):
    box = host.create(allow=["example.test"])
    sleeper = box.processes.start("sleep 1000")
    written = mark(box)
    forks = box.fork(10)
    family = [box, *forks]
    script = f"kill -0 {sleeper.pid} && echo $HOSTNAME $SRANDOM$SRANDOM"
    names, randoms = zip(*each(lambda one: one.run(script).stdout.split(), family), strict=True)
    assert len(set(names)) == len(set(randoms)) == 11
    assert each(marks, family) == [{written}] * 11
    own = each(mark, family)
    assert each(marks, family) == [{text} for text in own]
    assert all((f.info.parent_id, f.info.policy) == (box.id, box.info.policy) for f in forks)
    box.delete()
    forks[0].suspend()
    (grandchild,) = forks[0].fork()
    assert marks(grandchild) == {own[1]}


@pytest.mark.parametrize("step", ["vmm.snapshot.stored", "scheduler.capture.stored"])
def test_a_collection_during_a_snapshot_spares_it(host, client, step):
    box = host.create()
    written = mark(box)
    box.snapshot("doomed")
    (doomed,) = host.objects()
    with ThreadPoolExecutor() as threads, host.installation.failpoint(step) as point:
        taking = threads.submit(box.snapshot)
        point.wait()
        asked = time.time()
        client.snapshots.delete("doomed")
        wait_for(lambda: not doomed.exists(), "the collector")
        # It may have nothing to remove, since a save keeps all of its parent's chunks.
        wait_for(lambda: last_report(FolderBucket(host.store)).time > asked, "the sweep")
    mark(box)
    box.rollback(taking.result())
    assert marks(box) == {written}
    assert not client.store.verify().damage


def test_a_volume_outlives_its_writers_and_is_shared_by_readers(host, client):
    volume = client.volumes.create("work", size=32)
    writer = host.create(volumes={"/data": "work"})
    first = mark(writer, DATA)
    writer.suspend()
    with pytest.raises(errors.WrongStateError, match=writer.id):
        host.create(volumes={"/data": "work"})
    early = host.create(volumes={"/data": "work:ro"})
    seen = early.snapshot()
    early.suspend()
    assert marks(writer, DATA) == {first}
    second = mark(writer, DATA)
    writer.delete()

    writer = host.create(volumes={"/elsewhere": volume})
    assert marks(writer, ["/elsewhere/mark"]) == {second}
    third = mark(writer, ["/elsewhere/mark"])
    writer.suspend()
    writer.delete()

    reader = host.create(volumes={"/data": "work:ro"})
    readers = [reader, *reader.fork()]
    assert each(lambda box: marks(box, DATA), readers) == [{third}] * 2
    assert "Read-only" in reader.run("touch /data/new", user="root").stderr
    assert set(client.volumes.list()[0].reader_ids) == {box.id for box in (early, *readers)}
    assert marks(early, DATA) == {first}
    each(lambda box: box.delete(), [early, *readers])
    client.volumes.delete(volume)
    assert marks(host.create(seen), DATA) == {first}


def test_a_writer_is_forked_rolled_back_and_saved(host, client):
    client.volumes.create("work", size=32)
    writer = host.create(host.create().snapshot(), volumes={"/data": "work"})
    mark(writer)
    first = mark(writer, DATA)
    writer.rollback()  # To its start, which has no volume.
    assert marks(writer, DATA) == {first} and not writer.files.exists(MARK_FILES[0])

    snapshot = writer.snapshot()
    (fork,) = writer.fork()
    assert fork.info.volumes[0].private_copy and not writer.info.volumes[0].private_copy
    mark(writer, DATA)
    assert marks(fork, DATA) == {first}
    writer.rollback()
    mark(fork, DATA)
    assert marks(writer, DATA) == {first}
    fork.suspend()
    fork.rollback()
    assert marks(fork, DATA) == {first}

    saved = mark(writer, DATA)
    host.installation.cli("volume", "save", "work")
    mark(fork, DATA)
    fork.delete()
    assert marks(host.create(volumes={"/data": "work:ro"}), DATA) == {saved}
    with pytest.raises(errors.WrongStateError, match="--cold"):
        writer.rollback(snapshot)
    if size(usual=False, full=True):  # A whole boot.
        writer.rollback(snapshot, cold=True)
        assert marks(writer, DATA) == {saved}
