from types import SimpleNamespace

import pytest

from caisson_proto.vmm.v1.storage_pb2 import MachineSpec
from caisson_vmm.model.errors import BuildError, disk_full
from caisson_vmm.snapshots.image_upgrade import ImageUpgrade

NAMES = ("kernel", "initrd", "agent", "template")


@pytest.fixture
def current(tmp_path):
    for name in NAMES:
        (tmp_path / name).write_text("new")
    return SimpleNamespace(**{n: SimpleNamespace(digest="new", path=tmp_path / n) for n in NAMES})


def images(cached=None, built=None):
    async def build(*_):
        if not built:
            raise BuildError("The mirror is away.")
        return built

    return SimpleNamespace(cached=lambda _: cached, build=build)


async def replaced(upgrade, folder, kernel="image-new"):
    spec = MachineSpec(images=dict.fromkeys(NAMES, "image-old") | {"kernel": kernel})
    before = dict(spec.images)
    folder.mkdir()
    for name in NAMES:
        (folder / name).write_text("old")
    await upgrade.choose(spec)
    upgrade.link(folder)
    named = {name for name in NAMES if spec.images[name] != before[name]}
    assert named == {name for name in NAMES if (folder / name).read_text() == "new"}
    return named


@pytest.mark.parametrize(
    ("kernel", "names"),
    [("image-new", {"agent", "initrd"}), ("image-old", {"agent", "initrd", "kernel"})],
)
async def test_modules_always_go_with_their_kernel(tmp_path, current, kernel, names):
    upgrade = ImageUpgrade(images(built=current), lambda: None)
    assert await replaced(upgrade, tmp_path / "first", kernel) == names
    assert upgrade.give_up(OSError())
    assert not await replaced(upgrade, tmp_path / "second", kernel)
    assert not upgrade.give_up(OSError())


async def test_a_boot_does_without_what_cannot_be_had(tmp_path, current):
    def full():
        raise disk_full("build")

    assert not await replaced(ImageUpgrade(images(), lambda: None), tmp_path / "offline")
    assert not await replaced(ImageUpgrade(images(built=current), full), tmp_path / "full")
    assert await replaced(ImageUpgrade(images(cached=current), full), tmp_path / "cached")
