"""Served files hold the right bytes, whatever is killed and whenever the store is away."""

import errno
import mmap
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from caisson_vmm.host import served
from caisson_vmm.host.sparse import punch
from caisson_vmm.model.pages import PAGE, SEGMENT, byte_count
from caisson_vmm.pager.waiting import MAX_WAITS
from caisson_vmm.serving import drives
from caisson_vmm.store.chunks import chunk_key
from caisson_vmm.store.pieces import chunks_in
from caisson_vmm.worker.cleanup import remove_all
from tests.support.installation import wait_for
from tests.support.size import only_full, size
from tests.support.stored import flip

SIZE = 3 * SEGMENT + 5 * PAGE


def step(rng, descriptor, model):
    """One read, write or discard, of whole pages or not."""
    unit = rng.choice([1, 512, PAGE])
    start = rng.randrange(len(model) // unit) * unit
    end = min(start + rng.choice([1, 3, 40, 300]) * unit, len(model))
    match rng.choice(["read", "write", "write", "discard"]):
        case "read":
            assert os.pread(descriptor, end - start, start) == model[start:end]
        case "write":
            model[start:end] = rng.randbytes(end - start)
            assert os.pwrite(descriptor, model[start:end], start) == end - start
        case "discard":
            model[start:end] = bytes(end - start)
            punch(descriptor, start, end - start)


def test_each_save_of_a_drive_has_what_the_drive_has(host):
    path, model, _ = host.serve(SIZE, writable=True)
    rng, parent = random.Random(1), None
    with open(path, "r+b", 0) as file:
        for number in range(25):
            for _ in range(rng.choice([0, 3, 40])):
                step(rng, file.fileno(), model)
            if number % 4 == 3:
                start = rng.randrange(1, SIZE // PAGE - 101) * PAGE
                # As from a file system with smaller blocks.
                drives.discard(path, start - 1024, 100 * PAGE + 2048)
                model[start : start + 100 * PAGE] = bytes(100 * PAGE)
            # As after a restart of the vmm, now and then.
            delta = drives.take_changes(path, parent if number % 7 else None, number % 2 == 0)
            _, parent = host.store(delta)
            assert host.unpacked(parent) == model
        assert file.read() == model


def test_a_drive_that_the_vmm_has_lengthened_is_served_and_saved_whole(host):
    path, model, _ = host.serve(SIZE, writable=True)
    with open(path, "r+b", 0) as file:
        _, parent = host.store(drives.take_changes(path, None, running=False))
        os.truncate(served.backing(path), 2 * SIZE)
        assert file.seek(0, os.SEEK_END) == 2 * SIZE
        os.pwrite(file.fileno(), b"across", SIZE - 3)
        model[-3:] = b"across" + bytes(SIZE - 3)
        assert os.pread(file.fileno(), 3 * SIZE, 0) == model
        with pytest.raises(OSError, match="too large"):
            os.pwrite(file.fileno(), b"beyond", 2 * SIZE)
    for earlier in (parent, None):
        assert host.unpacked(host.store(drives.take_changes(path, earlier, False))[1]) == model


def test_a_save_reads_only_what_was_written_since_the_last(host):
    path, _, _ = host.serve(SIZE, writable=True)
    with open(path, "r+b", 0) as file:
        os.pwrite(file.fileno(), os.urandom(SEGMENT), 0)
        _, first = host.store(drives.take_changes(path, None, running=False))
        assert not drives.changed_bytes(path)
        os.pwrite(file.fileno(), b"x", SEGMENT // 2)
    (patch,) = drives.take_changes(path, first, running=False).patches
    assert byte_count(patch.pages) == PAGE


def test_no_request_is_lost_or_repeated_when_the_pager_is_killed(host):
    files, done = [host.serve(SIZE + n * PAGE, writable=True) for n in range(3)], threading.Event()
    steps = [0] * len(files)

    def work(number):
        (path, model, _), rng = files[number], random.Random(number)
        with open(path, "r+b", 0) as file:
            while not done.is_set():
                step(rng, file.fileno(), model)
                steps[number] += 1
            assert file.read() == model

    with ThreadPoolExecutor() as pool:
        works = [pool.submit(work, number) for number in range(len(files))]
        try:
            for _ in range(size(usual=3, full=100)):
                enough = min(steps) + 20
                wait_for(lambda: min(steps) > enough or any(w.done() for w in works), "work")  # noqa: B023
                host.kill("python")
        finally:
            done.set()
        for each in works:
            each.result()


def test_an_open_file_outlives_the_vmm_and_the_pager(host):
    path, content, _ = host.serve(SIZE)
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapped:
        host.stop_vmm()
        host.kill("python")
        with ThreadPoolExecutor() as pool:
            reading = pool.submit(os.pread, file.fileno(), SIZE, 0)
            with pytest.raises(TimeoutError):
                reading.result(0.3)
            host.start_vmm()
            assert reading.result() == content
        assert mapped[:] == content
        assert not host.serving.pager.is_new

        # The control: without the holder, the connection ends.
        other, _, _ = host.serve(SIZE + PAGE)
        with open(other, "rb") as unread:
            host.stop_vmm()
            remove_all(host.settings)
            with pytest.raises(OSError, match=r"not connected|abort"):
                unread.read()
    host.start_vmm()
    assert host.serving.pager.is_new


@pytest.mark.parametrize("fault", ["away", "missing", "changed", "swapped"])
def test_a_reader_waits_until_the_store_has_the_right_chunk(host, fault):
    path, content, object_id = host.serve(SIZE)
    first, second, *_ = chunks_in(host.objects.manifest(object_id).files["f"])
    stored = host.objects.root / chunk_key(first)
    right = stored.read_bytes()
    if fault == "away":
        host.keys.down = True
    elif fault == "missing":
        stored.unlink()
    else:
        other = (host.objects.root / chunk_key(second)).read_bytes()
        stored.write_bytes(flip(right) if fault == "changed" else other)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(path.read_bytes)
        try:
            wait, *_ = wait_for(host.serving.fetcher.waits, "a wait", 30)
            wait_for(lambda: wait.failure, "its cause", 30)
            assert ("cannot be had" if fault == "away" else "damaged") in wait.cause
            assert not reading.done()
        finally:
            host.keys.down = False
            stored.write_bytes(right)
        assert reading.result() == content


def test_a_reader_that_waits_can_be_killed_and_holds_up_no_other(host):
    fetched, content, _ = host.serve(SIZE + PAGE)
    file = host.serving.files.at(fetched)
    host.call(host.serving.fetcher.fetch_rest(lambda: [file]))
    path, _, _ = host.serve(SIZE, writable=True)
    host.keys.down = True
    readers = [subprocess.Popen(["cat", path], stdout=subprocess.DEVNULL) for _ in range(12)]
    try:
        wait_for(lambda: len(host.serving.fetcher.waits()) == len(readers), "all to wait", 30)
        assert fetched.read_bytes() == content
    finally:
        for reader in readers:
            reader.kill()
    assert {reader.wait(30) for reader in readers} == {-9}


FLOOD = f"""
f = os.open(sys.argv[3], os.O_RDONLY, dir_fd=mount)
for start in range(0, {SIZE}, {2 * PAGE}):
    os.posix_fadvise(f, start, {PAGE}, os.POSIX_FADV_WILLNEED)
sys.stdin.read()
"""


@only_full
@pytest.mark.parametrize("uid", [1234, 0], ids=["a vmm", "the control, which has no limit"])
def test_a_vmm_that_floods_the_pager_with_read_ahead_holds_few_of_its_threads(host, uid):
    path, content, _ = host.serve(SIZE)
    mount, host.keys.down = host.home.state("vmm") / served.MOUNT, True
    script = AS_A_VMM.replace("1234", str(uid))
    argv = [sys.executable, "-Sc", script, mount, FLOOD, served.id_of(path)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE):
        wait_for(lambda: len(host.serving.fetcher.waits()) >= MAX_WAITS, "the flood", 60)
        if uid:
            time.sleep(3)
            assert len(host.serving.fetcher.waits()) == MAX_WAITS
        else:
            wait_for(lambda: len(host.serving.fetcher.waits()) > MAX_WAITS, "more", 60)
        host.keys.down = False
        # The pages that it was refused are read again for whoever needs them.
        assert path.read_bytes() == content


def test_there_is_no_room_for_a_file_that_would_not_fit_beside_what_others_have_yet_to_fetch(
    host, monkeypatch
):
    new, other = (host.serving.files.at(host.serve(SIZE + n * PAGE)[0]) for n in range(2))
    fetcher, room = host.serving.fetcher, host.objects.keep_free + sum(new.chunks.values())
    monkeypatch.setattr(type(host.objects.cache), "room", room)
    assert fetcher.has_room_for([new], [new])
    assert not fetcher.has_room_for([new], [other])
    host.call(fetcher.fetch_rest(lambda: [other]))
    assert fetcher.has_room_for([new], [other])
    monkeypatch.setattr(type(host.objects.cache), "room", 0)
    assert fetcher.has_room_for([other], [new])


def test_a_power_cut_keeps_what_was_flushed_and_puts_no_zeros_in_place_of_the_rest(host):
    path, model, _ = host.serve(SIZE, writable=True)
    first, unflushed, *_ = (n for n in range(0, SIZE, PAGE) if any(model[n : n + PAGE]))
    with open(path, "r+b", 0) as file:
        os.pwrite(file.fileno(), b"a" * PAGE, first)
        os.fsync(file.fileno())
        os.pwrite(file.fileno(), b"b" * PAGE, unflushed)
    model[first : first + PAGE] = b"a" * PAGE
    host.stop_vmm()
    remove_all(host.settings)
    # The mark has reached the disk, and its data has not.
    folder = served.folder_of(path)
    with open(folder / served.DATA, "r+b") as data:
        punch(data.fileno(), unflushed, PAGE)
    (folder / served.own_name()).rename(folder / f"{served.OWN_PREFIX}earlier")
    host.start_vmm()
    assert path.read_bytes() == model


def test_a_deleted_snapshots_chunks_stay_for_as_long_as_a_file_needs_them(host):
    path, content, object_id = host.serve(SIZE)
    host.objects.delete(object_id)
    host.objects.collect_garbage([])
    assert path.read_bytes() == content
    path.unlink()
    wait_for(lambda: not any((host.home.state("vmm") / served.SERVED).iterdir()), "its removal", 30)
    host.objects.collect_garbage([])
    assert not [*host.objects.root.glob("chunks/*/*"), *host.objects.root.glob("objects/*")]
    assert not any(host.objects.cache.root.iterdir())


def test_a_copy_of_the_state_folder_without_hard_links_loses_nothing(host):
    path, content, _ = host.serve(SIZE, writable=True)
    host.stop_vmm()
    target = os.readlink(path)
    path.unlink()
    path.symlink_to(target)
    host.start_vmm()
    host.call(host.serving.files.remove_unused())
    assert path.read_bytes() == content


AS_A_VMM = """
import os, sys
mount = os.open(sys.argv[1], os.O_PATH)
os.setuid(1234)
try:
    exec(sys.argv[2])
except OSError as error:
    sys.exit(error.errno)
"""


def test_a_jailed_vmm_can_write_only_within_its_own_drive(host):
    drive, shared = (host.serve(SIZE + n * PAGE, writable=not n)[0] for n in range(2))
    mount = host.home.state("vmm") / served.MOUNT

    def attempt(path, flags, action="pass"):
        code = f"f = os.open({served.id_of(path) or path!r}, os.{flags}, dir_fd=mount); {action}"
        return subprocess.run([sys.executable, "-Sc", AS_A_VMM, mount, code]).returncode

    assert attempt(drive, "O_RDONLY") == errno.EACCES
    assert attempt(shared, "O_RDWR") == errno.EACCES
    assert attempt(".", "O_RDONLY", "os.listdir(f)") == errno.ENOSYS
    assert attempt(shared, "O_RDONLY", "os.read(f, 1)") == 0
    os.chown(served.backing(drive), 1234, 1234)
    assert attempt(drive, "O_RDWR", f"os.pwrite(f, b'x', {SIZE - 1})") == 0
    assert attempt(drive, "O_RDWR", f"os.pwrite(f, b'x', {SIZE})") == errno.EFBIG
    assert attempt(drive, "O_RDWR", "os.ftruncate(f, 0)") == errno.EPERM
