import io
import random
import tarfile
import threading
from contextlib import nullcontext

import pytest

from caisson_lib.base.errors import Reason
from caisson_proto.api.v1 import file_pb2 as pb
from tests.support.guest import MIB, refused
from tests.support.installation import wait_for
from tests.support.size import only_full


def tar_of(*members, mode="w"):
    """Each member is its name, its content and further attributes."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, data, attributes in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            for attribute, value in attributes.items():
                setattr(member, attribute, value)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def names_in(guest, folder, **fields):
    return [entry.path.partition(f"{folder}/")[2] for entry in guest.list(folder, **fields)]


def uploads_under_way(guest):
    targets = (entry.symlink_target for entry in guest.list("/proc/1/fd", user="root"))
    return sum("/#" in target for target in targets)


@pytest.mark.parametrize("size", [0, 1, 8 * MIB + 1])
def test_a_file_goes_in_and_out_intact(guest, size):
    data = random.Random(size).randbytes(size)
    info = guest.write("new/parents/file", data)
    assert (info.path, info.size) == ("/home/user/new/parents/file", size)
    assert (info.owner, info.group, info.mode) == ("user", "user", 0o644)
    assert guest.read("~/new/parents/file") == data


def test_overwriting_follows_links_and_keeps_owner_and_mode(guest):
    guest.write("script", b"old", mode=0o750)
    guest.sh("ln -s script link")
    guest.write("/home/user/link", b"new", user="root")
    info = guest.call("StatFile", path="script").info
    assert (guest.read("script"), info.owner, info.mode) == (b"new", "user", 0o750)
    link = guest.call("StatFile", path="link").info
    assert (link.type, link.symlink_target) == (pb.FILE_TYPE_SYMLINK, "script")


@pytest.mark.parametrize("method", [pb.WRITE_METHOD_UNSPECIFIED, pb.WRITE_METHOD_IN_PLACE])
def test_an_interrupted_upload_leaves_the_old_file_and_nothing_else(guest, method):
    guest.write("atomic/file", b"old")
    first = {"path": "atomic/file", "data": bytes(MIB), "method": method}
    with refused(Reason.INVALID_ARGUMENT, "last"):
        guest.upload("WriteFile", [first | {"path": "atomic/new"}])
    with refused(Reason.INVALID_ARGUMENT, "last"):
        guest.upload("WriteFile", [first])
    cancelled = threading.Event()

    def stalling():
        yield pb.WriteFileRequest(sandbox_id=guest.ref.sandbox_id, **first)
        cancelled.wait()

    call = guest.worker.files.WriteFile.future(stalling())
    try:
        wait_for(lambda: uploads_under_way(guest), "the upload to begin")
        assert (names_in(guest, "atomic"), guest.read("atomic/file")) == (["file"], b"old")
    finally:
        call.cancel()
        cancelled.set()
    wait_for(lambda: not uploads_under_way(guest), "the upload to be dropped")
    assert (names_in(guest, "atomic"), guest.read("atomic/file")) == (["file"], b"old")


@pytest.mark.parametrize("finishes", [True, False])
def test_a_stalled_upload_of_a_new_file_does_not_spoil_a_later_one(guest, finishes):
    fields = {"path": f"raced-{finishes}", "method": pb.WRITE_METHOD_IN_PLACE}

    def stalling():
        yield fields | {"data": b"a" * MIB}
        wait_for(lambda: uploads_under_way(guest), "the upload to begin")
        guest.upload("WriteFile", [fields | {"data": b"later", "last": True}])
        yield {"data": b"a", "last": finishes}

    with nullcontext() if finishes else refused(Reason.INVALID_ARGUMENT, "last"):
        guest.upload("WriteFile", stalling())
    assert guest.read(fields["path"]) == (b"a" * (MIB + 1) if finishes else b"later")


def test_a_call_has_only_its_users_rights(guest):
    guest.write("readonly", b"kept", mode=0o444)
    for attempt in (
        lambda: guest.read("/etc/shadow"),
        lambda: guest.write("/etc/new", bytes(4 * MIB)),
        lambda: guest.write("readonly", b"x"),
        lambda: guest.list("/root"),
        lambda: guest.call("RemoveFile", path="/etc/passwd"),
    ):
        with refused(Reason.PERMISSION_DENIED):
            attempt()
    assert guest.read("/etc/shadow", user="root").startswith(b"root:")
    assert guest.write("/etc/new", b"x", user="root").owner == "root"


def test_a_folder_with_an_unreadable_file_is_refused_before_its_first_byte(guest):
    guest.write("mixed/a", bytes(MIB))
    guest.write("/home/user/mixed/b", b"private", user="root", mode=0o600)
    with refused(Reason.PERMISSION_DENIED, "mixed/b"):
        next(guest.stream("ReadFolder", path="mixed"))


def test_listing_making_moving_and_removing(guest):
    for _ in range(2):
        assert guest.call("MakeFolder", path="tree/b/c").info.type == pb.FILE_TYPE_FOLDER
    guest.write("tree/z", b"")
    guest.call("MoveFile", path="tree/z", destination="tree/a/z")
    assert names_in(guest, "tree") == ["a", "b"]
    assert names_in(guest, "tree", depth=5) == ["a", "a/z", "b", "b/c"]
    with refused(Reason.ALREADY_EXISTS):
        guest.call("MakeFolder", path="tree/a/z")
    with refused(Reason.ALREADY_EXISTS, "tree/b"):
        guest.call("MoveFile", path="tree/a", destination="tree/b")
    with refused(Reason.INVALID_ARGUMENT, "folder"):
        guest.read("tree")
    with refused(Reason.FILE_NOT_FOUND):
        guest.call("StatFile", path="tree/a/z/below-a-file")
    with refused(Reason.INVALID_ARGUMENT):
        guest.call("RemoveFile", path="/tmp/..", user="root")
    guest.call("RemoveFile", path="tree")
    with refused(Reason.FILE_NOT_FOUND, "/home/user/tree"):
        guest.call("StatFile", path="tree")


def test_a_long_listing_comes_in_batches(guest):
    guest.sh("mkdir /dev/shm/many; cd /dev/shm/many; seq -w 1500 | xargs touch")
    assert names_in(guest, "/dev/shm/many") == [f"{number:04}" for number in range(1, 1501)]


def test_pipes_devices_and_odd_names_neither_hang_nor_crash(guest):
    guest.sh(r"""mkdir odd; cd odd; mkfifo pipe; ln -s loop loop; echo x > "$(printf 'a\377')" """)
    for path in ("odd/pipe", "/dev/zero"):
        with refused(Reason.INVALID_ARGUMENT, "not a file"):
            guest.read(path)
        with refused(Reason.INVALID_ARGUMENT, "not a file"):
            guest.write(path, b"x")
    with refused(Reason.INVALID_ARGUMENT, "symbolic links"):
        guest.read("odd/loop")
    with refused(Reason.INVALID_ARGUMENT, "NUL"):
        guest.read("a\0b")
    assert names_in(guest, "odd") == [r"a\xff", "loop", "pipe"]
    with tarfile.open(fileobj=io.BytesIO(guest.read("odd", "ReadFolder"))) as archive:
        assert archive.getnames() == ["a\udcff", "loop", "pipe"]
    guest.call("RemoveFile", path="odd")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_folder_goes_in_and_out_intact(guest, mode):
    big = random.Random(2).randbytes(MIB + 3)
    long = "sub/" + "é" * 100
    packed = tar_of(
        ("./sub", b"", {"type": tarfile.DIRTYPE, "mode": 0o555}),
        (long, big, {"mode": 0o755, "mtime": 1_000_000}),
        ("hard", b"", {"type": tarfile.LNKTYPE, "linkname": long}),
        ("soft", b"", {"type": tarfile.SYMTYPE, "linkname": "/etc/passwd"}),
        mode=mode,
    )
    assert guest.write(f"folder-{mode}", packed, "WriteFolder").owner == "user"
    with tarfile.open(fileobj=io.BytesIO(guest.read(f"folder-{mode}", "ReadFolder"))) as archive:
        hard, soft, sub, file = archive.getmembers()
        assert (sub.mode, file.name, file.mode, file.mtime) == (0o555, long, 0o755, 1_000_000)
        assert archive.extractfile(file).read() == archive.extractfile(hard).read() == big
        assert soft.linkname == "/etc/passwd"


@pytest.mark.parametrize(
    "packed",
    [
        b"not a tar archive" * 100,
        tar_of(("../escaped", b"x", {})),
        tar_of(("up", b"", {"type": tarfile.SYMTYPE, "linkname": ".."}), ("up/escaped", b"x", {})),
        tar_of(("escaped", bytes(100_000), {}))[:50_000],
        tar_of(("escaped", b"", {"type": tarfile.CHRTYPE})),
    ],
    ids=["garbage", "dots", "link", "cut", "device"],
)
def test_a_bad_archive_is_refused(guest, packed):
    with refused(Reason.INVALID_ARGUMENT, "archive"):
        guest.write("bad/inner", packed, "WriteFolder")
    assert not [name for name in names_in(guest, "bad", depth=3) if "escaped" in name]


def test_a_watch_follows_new_folders_and_ends_with_its_own(guest):
    guest.call("MakeFolder", path="watched/old")
    replies = guest.stream("WatchFiles", path="watched", recursive=True)
    assert next(replies) == pb.WatchFilesResponse()
    changes = ((reply.path, reply.change) for reply in replies)
    for _ in range(2):
        guest.write("watched/old/uploaded", b"x")
        assert next(changes) == ("old/uploaded", pb.FILE_CHANGE_CREATED)
    for script, change in (
        ("mkdir -p a/b; touch a/b/c", ("a/b/c", pb.FILE_CHANGE_CREATED)),
        ("mv a z", ("a", pb.FILE_CHANGE_RENAMED)),
        ("echo x >> z/b/c", ("z/b/c", pb.FILE_CHANGE_WRITTEN)),
        ("chmod 600 z/b/c", ("z/b/c", pb.FILE_CHANGE_ATTRIBUTES)),
        ("rm z/b/c", ("z/b/c", pb.FILE_CHANGE_REMOVED)),
    ):
        guest.sh(script, cwd="watched")
        assert change in changes
    guest.call("RemoveFile", path="watched")
    assert list(changes)[-1] == ("", pb.FILE_CHANGE_REMOVED)


@only_full
def test_a_polled_watcher_has_every_earlier_change_and_ends_on_request(fresh):
    fresh.call("MakeFolder", path="polled")
    threads = fresh.number("/proc/1/status", "Threads")
    made = fresh.call("CreateWatcher", path="polled", recursive=True, describe=True)
    watcher = {"watcher_id": made.watcher_id}
    fresh.write("polled/a", b"abc")
    (change,) = fresh.call("PollWatcher", **watcher).changes
    assert (change.path, change.change, change.info.size) == ("a", pb.FILE_CHANGE_CREATED, 3)
    assert not fresh.call("PollWatcher", **watcher).changes

    fresh.sh("seq 1200 | xargs mkdir", cwd="polled")
    first, second = fresh.call("PollWatcher", **watcher), fresh.call("PollWatcher", **watcher)
    assert (first.more, second.more) == (True, False)
    assert [int(each.path) for each in (*first.changes, *second.changes)] == list(range(1, 1201))

    fresh.sh("seq 1200 | xargs rmdir", cwd="polled")
    fresh.call("DeleteWatcher", **watcher)
    wait_for(lambda: fresh.number("/proc/1/status", "Threads") <= threads, "its thread to end")
    with refused(Reason.FILE_NOT_FOUND, "no such watcher"):
        fresh.call("PollWatcher", **watcher)


def put(guest, path, data, **fields):
    return guest.upload("WriteFile", [{"path": path, "data": data, "last": True, **fields}]).info


def test_a_privileged_call_passes_checks_and_its_user_owns_the_result(guest):
    with refused(Reason.PERMISSION_DENIED):
        put(guest, "/opt/made/file", b"x")
    put(guest, "/opt/made/file", b"x", access={"privileged": True})
    assert guest.sh("stat -c %U /opt/made /opt/made/file").split() == ["user", "user"]
    info = guest.call(
        "ChangeFile", path="/opt/made/file", uid=7, mode=0o4700, access={"privileged": True}
    ).info
    assert (info.uid, info.group, info.mode) == (7, "user", 0o4700)
    with refused(Reason.PERMISSION_DENIED):
        guest.read("/opt/made/file")


def test_no_path_or_link_leads_out_of_a_root(guest):
    guest.sh("mkdir jail; echo secret > outside; ln -s /home/user/outside jail/link")
    access = {"root": "jail", "privileged": True}
    for path in ("link", "../outside"):
        assert guest.read(f"jail/{path}") == b"secret\n"
        with refused(Reason.FILE_NOT_FOUND):
            guest.read(path, access=access)
    assert put(guest, "/new", b"inside", access=access).path == "/new"
    assert guest.read("jail/new") == b"inside"


def test_write_methods_and_attributes(guest):
    put(guest, "first", b"one", method=pb.WRITE_METHOD_EXCLUSIVE, attributes=["a=1=2", "b="])
    with refused(Reason.ALREADY_EXISTS):
        put(guest, "first", b"two", method=pb.WRITE_METHOD_EXCLUSIVE)
    assert guest.call("StatFile", path="first").info.attributes == {"a": "1=2", "b": ""}
    guest.sh("ln first hard; ln -s first soft")
    put(guest, "soft", b"three", method=pb.WRITE_METHOD_IN_PLACE, attributes=["c=3"])
    assert guest.read("hard") == b"three"
    assert guest.call("StatFile", path="hard").info.attributes == {"c": "3"}
    end = guest.call("StatFile", path="soft").info.link_end
    assert end == pb.LinkEnd(path="/home/user/first", type=pb.FILE_TYPE_FILE, mode=0o644)


def test_dropped_calls_leave_no_thread_behind(fresh):
    fresh.sh("truncate -s 1G sparse")
    dropped = [fresh.stream("ReadFile", path="sparse"), fresh.stream("WatchFiles", path=".")]
    for replies in dropped:
        next(replies)
    # Besides the main thread, one is reading this figure.
    assert fresh.number("/proc/1/status", "Threads") >= 4
    for replies in dropped:
        replies.close()
    wait_for(lambda: fresh.number("/proc/1/status", "Threads") == 2, "the threads to end")
