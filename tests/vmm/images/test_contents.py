import struct

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images import Images
from caisson_vmm.images.agent import agent_sources
from caisson_vmm.images.initrd import load_order
from caisson_vmm.images.kernel import extract_elf


def bz_image(payload, sectors=2, offset=0):
    header = bytearray((sectors + 1) * 512 + offset)
    header[0x1F1] = sectors
    header[0x202:0x206] = b"HdrS"
    struct.pack_into("<II", header, 0x248, offset, len(payload))
    return bytes(header) + payload + b"the decompressor"


@given(st.binary(), st.integers(1, 40), st.integers(0, 2000))
def test_the_kernel_is_found_wherever_the_header_puts_it(elf, sectors, offset):
    payload = zstandard.compress(elf) + struct.pack("<I", len(elf))
    assert extract_elf(bz_image(payload, sectors, offset)) == elf


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "bzImage"), (bytes(4096), "bzImage"), (bz_image(b"xz"), "zstd")]
)
def test_another_kind_of_kernel_is_refused(content, cause):
    with pytest.raises(CaissonError, match=cause):
        extract_elf(content)


@given(st.lists(st.sets(st.integers(0, 7)), min_size=8, max_size=8), st.lists(st.integers(0, 7)))
def test_modules_load_once_and_after_what_they_need(edges, wanted):
    needs = {module: [n for n in each if n < module] for module, each in enumerate(edges)}
    order = load_order(wanted, needs.get)
    assert len(order) == len(set(order))
    assert set(order) == set(wanted).union(*(needs[module] for module in order))
    assert all(set(needs[module]) <= set(order[:at]) for at, module in enumerate(order))


def test_the_agent_gets_only_the_stubs_that_it_imports(tmp_path):
    files = {
        "agent/__init__.py": "import os\nfrom . import part",
        "agent/deep/part.py": "def late():\n    from stubs.v1 import a_pb2, b_pb2 as b",
        "stubs/__init__.py": "",
        "stubs/v1/__init__.py": "",
        "stubs/v1/a_pb2.py": "from stubs.v1.c_pb2 import Message",
        "stubs/v1/b_pb2.py": "import stubs.v1.a_pb2",
        "stubs/v1/c_pb2.py": "",
    }
    unused = {"stubs/v1/d_pb2.py": "", "stubs/v1/a_pb2.pyi": "", "agent/x.pyc": ""}
    for name, text in (files | unused).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    sources = agent_sources(tmp_path / "agent", tmp_path / "stubs")
    assert sources == {name: text.encode() for name, text in files.items()}


async def test_an_unknown_template_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(CaissonError, match="base, data") as refused:
        await Images(tmp_path, VmmSettings()).build("../base", print)
    assert refused.value.reason == Reason.TEMPLATE_NOT_FOUND


async def test_a_cache_that_cannot_be_written_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    images = Images(tmp_path / "file", VmmSettings())
    assert images.cached("base") is None
    with pytest.raises(CaissonError, match="cache_dir") as failure:
        await images.build("base", print)
    assert failure.value.reason == Reason.TEMPLATE_BUILD_FAILED
