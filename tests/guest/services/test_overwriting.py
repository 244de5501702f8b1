"""A write over a file does what `cat > file` would, and is whole or not at all."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from caisson_lib.base.errors import Reason
from caisson_proto.api.v1 import file_pb2 as pb
from tests.support.guest import MIB, read_until, refused

SETUP = """
mkdir -p /srv/over; cd /srv/over
mkdir mine small
for name in own shared source target mine/first mine/shared mine/source mine/held mine/tagged; do
    echo old > $name
done
chown user: own mine mine/first mine/source mine/held mine/tagged source
chmod 666 shared mine/shared
ln mine/first mine/second
touch mine/mirror mine/target
mount --bind mine/source mine/mirror
mount --bind source mine/target
mount -t tmpfs -o size=2m,mode=777 small small
"""


@pytest.fixture(scope="module", autouse=True)
def files(guest):
    guest.sh(f"set -e{SETUP}", user="root")


@pytest.mark.parametrize(
    ("written", "read", "owner"),
    [
        ("mine/first", "mine/second", "user"),
        ("own", "own", "user"),
        ("shared", "shared", "root"),
        ("mine/shared", "mine/shared", "root"),
        ("mine/source", "mine/mirror", "user"),
        ("mine/target", "source", "user"),
    ],
)
def test_every_name_has_the_new_text_and_the_owner_stays(guest, written, read, owner):
    with refused(Reason.INVALID_ARGUMENT, "last"):
        guest.upload("WriteFile", [{"path": f"/srv/over/{written}", "data": bytes(MIB)}])
    assert guest.read(f"/srv/over/{read}") == b"old\n"
    assert guest.write(f"/srv/over/{written}", b"new").owner == owner
    assert guest.read(f"/srv/over/{read}") == b"new"


def test_staging_lends_the_user_no_rights(guest):
    for path, fields in (("target", {}), ("new", {}), ("shared", {"mode": 0o777})):
        with refused(Reason.PERMISSION_DENIED):
            guest.write(f"/srv/over/{path}", b"refused", **fields)
    assert b"refused" not in guest.read("/srv/over/shared")


def test_a_command_that_holds_the_file_open_sees_the_new_text(guest):
    events = guest.events(
        "exec 3< held; echo open; until [ -e go ]; do sleep 0.1; done; cat <&3",
        cwd="/srv/over/mine",
    )
    read_until(events, b"open")
    guest.write("/srv/over/mine/held", b"new")
    guest.write("/srv/over/mine/go", b"")
    assert b"".join(event.stdout for event in events) == b"new"


def test_a_file_that_nothing_holds_is_replaced_in_one_step_with_its_attributes(guest):
    path, old = "/srv/over/mine/tagged", bytes(4 * MIB)
    guest.write(path, old, attributes=["kept=1"], mode=0o640)
    inode = guest.sh(f"stat -c %i {path}")
    download = guest.stream("ReadFile", path=path)
    begun = next(download).data
    info = guest.write(path, b"new")
    assert begun + b"".join(reply.data for reply in download) == old
    assert (info.attributes, info.mode) == ({"kept": "1"}, 0o640)
    assert guest.sh(f"stat -c %i {path}") != inode


def test_writes_at_once_do_not_mix(guest):
    versions = [bytes([number]) * (MIB + number) for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda data: guest.write("/srv/over/mine/first", data), versions))
    assert guest.read("/srv/over/mine/second") in versions


def test_a_full_disk_keeps_the_old_text_and_takes_a_shorter_one(guest):
    path = "/srv/over/small/file"
    guest.sh(f"echo old > {path}; ln {path} {path}2")
    # The upload alone fits, but not twice.
    with refused(Reason.DISK_FULL):
        guest.write(path, bytes(MIB + MIB // 2))
    guest.sh(f"! cat /dev/zero > {path}3")
    with refused(Reason.DISK_FULL):
        guest.write(path, bytes(100_000))
    assert guest.read(path) == b"old\n"
    assert guest.write(f"{path}3", b"short").size == 5


@pytest.mark.parametrize("method", [pb.WRITE_METHOD_UNSPECIFIED, pb.WRITE_METHOD_IN_PLACE])
@pytest.mark.parametrize("path", ["/proc/sys/vm/swappiness", "/sys/block/vdc/queue/read_ahead_kb"])
def test_the_kernels_files_can_be_written(guest, path, method):
    value = f"{32 + 4 * method}\n".encode()
    guest.upload(
        "WriteFile", [{"path": path, "data": value, "last": True, "user": "root", "method": method}]
    )
    assert guest.read(path) == value


def test_a_running_program_can_be_replaced(guest):
    guest.sh("cp /bin/sleep nap")
    pid = guest.start(["/home/user/nap", "600"])
    assert guest.write("nap", b"new").size == 3
    guest.kill(pid)


def test_a_move_to_another_file_system_replaces_as_a_rename_does(guest):
    guest.sh("mkdir -p /dev/shm/d/e; cd /dev/shm; echo f > f; ln -s f l; ln -s ../f d/l; touch ~/l")
    for name in "dfl":
        guest.call("MoveFile", path=f"/dev/shm/{name}", destination=name)
    assert guest.sh("cat d/l l; readlink l; ls d /dev/shm").split() == [
        *"fff",
        "/dev/shm:",
        "d:",
        "e",
        "l",
    ]
