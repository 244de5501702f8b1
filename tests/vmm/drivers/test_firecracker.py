import asyncio
import os
from types import SimpleNamespace

import pytest

from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_vmm.drivers.base import DriverError
from caisson_vmm.drivers.firecracker.api import request
from caisson_vmm.drivers.firecracker.driver import Firecracker, boot_requests, load_request
from caisson_vmm.host import layout
from caisson_vmm.host.jail import Jail
from caisson_vmm.images import Images
from caisson_vmm.images.cache import LAYOUT
from caisson_vmm.images.firecracker import PINNED, PROGRAMS
from caisson_vmm.images.kernel import KERNEL_ARGUMENTS


def test_cet_is_hidden_from_guests_and_no_other_feature_is():
    (leaf,) = boot_requests(Shape(), PINNED.version)["/cpu-config"]["cpuid_modifiers"]
    assert (leaf["leaf"], leaf["subleaf"]) == ("0x7", "0x0")
    kept = {m["register"]: int(m["bitmap"].replace("x", "1"), 2) for m in leaf["modifiers"]}
    assert kept == {"ecx": 0xFFFF_FF7F, "edx": 0xFFEF_FFFF}
    assert {"ibt=off", "nousershstk"} <= set(KERNEL_ARGUMENTS.split())


@pytest.mark.parametrize(
    ("version", "field"), [("1.12.1", "enable_diff_snapshots"), ("1.16.1", "track_dirty_pages")]
)
def test_each_version_is_asked_to_track_pages_in_its_own_words(version, field):
    assert load_request(version).keys() - {"snapshot_path", "mem_backend"} == {field}


def test_only_a_version_that_knows_of_free_page_reporting_is_asked_for_it():
    assert boot_requests(Shape(), PINNED.version)["/balloon"]["free_page_reporting"]
    assert "free_page_reporting" not in boot_requests(Shape(), "1.13.1")["/balloon"]


async def ask(tmp_path, reply):
    async def answer(reader, writer):
        await reader.readuntil(b"}")
        writer.write(reply)
        writer.close()

    async with await asyncio.start_unix_server(answer, tmp_path / "api"):
        await request(tmp_path / "api", "PATCH", "/vm", {"state": "Paused"})


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (
            b"HTTP/1.1 400 \r\nContent-Length: 9\r\n\r\nno\x1b[2Jway",
            r"refused PATCH /vm: no\[2Jway",
        ),
        (b"HTTP/1.1 400 \r\nContent-Length: 9\r\n\r\nno", "cut short"),
        (b"HTTP/1.1 200 \r\nContent-Length: 99999\r\n\r\n" + bytes(99999), "too long"),
        (b"\0garbage", "did not answer"),
        (b"", "cut short"),
    ],
    ids=["refusal", "half", "flood", "garbage", "nothing"],
)
async def test_any_reply_but_success_is_a_driver_error(tmp_path, reply, cause):
    await ask(tmp_path, b"HTTP/1.1 204 \r\nConnection: keep-alive\r\n\r\n")
    with pytest.raises(DriverError, match=cause):
        await ask(tmp_path, reply)


@pytest.mark.parametrize(("keep_free", "failure"), [(1 << 60, "No space"), (0, "Firecracker")])
async def test_memory_is_not_dumped_without_room_for_it(tmp_path, keep_free, failure):
    """With room, the request is made, and finds no VM."""
    (tmp_path / "changes").touch()
    jail = Jail(tmp_path, 0, [], "")
    with pytest.raises((OSError, DriverError), match=failure):
        await Firecracker(None).save(jail, Shape(memory_mib=128), keep_free)


async def test_a_new_vmm_restores_a_base_with_the_download_of_the_last(tmp_path, monkeypatch):
    downloaded = PINNED.folder(tmp_path / "cache" / LAYOUT)
    downloaded.mkdir(parents=True)
    for name in PROGRAMS:
        (downloaded / name).touch(0o555)
    for name in (layout.STATE, layout.MEMORY, *layout.DRIVES):
        (tmp_path / name).touch()
    jail, spawned = Jail(tmp_path, os.getuid(), [], ""), []
    monkeypatch.setattr(jail, "spawn", spawned.append)
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=0))
    jail.ended.set()
    driver = Firecracker(Images(tmp_path / "cache", VmmSettings()))
    with pytest.raises(DriverError, match="did not start"):
        await driver.restore(jail, Shape(), (await driver.platform()).version)
    assert spawned[0][0] == downloaded / "jailer" and downloaded / "firecracker" in spawned[0]
