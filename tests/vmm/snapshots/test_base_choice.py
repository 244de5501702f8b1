import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.home import Home
from caisson_lib.base.tasks import Tasks
from caisson_lib.settings import parse_settings
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.vmm.v1.storage_pb2 import BaseRecord
from caisson_vmm.host import layout
from caisson_vmm.machines.boot_source import BootSource
from caisson_vmm.model.errors import LaunchError
from caisson_vmm.model.eviction import (
    RARE_BYTES,
    RARE_COUNT,
    RARE_IDLE_SECONDS,
    RARE_USES,
    RareBases,
    bases_to_keep,
)
from caisson_vmm.snapshots.bases import MAX_BASES, Bases

uses = st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 30)), unique=True, max_size=40)


@given(st.integers(1, 12), uses)
def test_a_tenant_within_its_share_loses_no_base(limit, uses):
    kept = bases_to_keep(limit, uses)
    assert len({base for _, base in kept}) == min(limit, len({base for _, base in uses}))
    had, has = Counter(tenant for tenant, _ in uses), Counter(tenant for tenant, _ in kept)
    assert all(has[tenant] >= min(count, limit // len(had)) for tenant, count in had.items())
    assert kept[-1:] == uses[-1:]


@given(
    st.lists(
        st.tuples(st.sampled_from("ab"), st.integers(1, 12), st.integers(0, 400)), max_size=40
    ),
    st.integers(1, RARE_BYTES),
)
def test_only_the_idle_rare_bases_of_a_tenant_with_many_are_dropped(bases, size):
    rare = RareBases()
    for base, (tenant, count, idle) in enumerate(bases):
        rare.note(base, tenant, -idle, count)
    dropped = rare.to_drop(dict.fromkeys(range(len(bases)), size), 0)
    for tenant in "ab":
        own = {
            n: idle for n, (t, count, idle) in enumerate(bases) if t == tenant and count < RARE_USES
        }
        idle = sorted(seconds for seconds in own.values() if seconds > RARE_IDLE_SECONDS)
        expected = idle[RARE_BYTES // size :] if len(own) > RARE_COUNT else []
        assert sorted(own[base] for base in dropped if bases[base][0] == tenant) == expected


def test_a_base_that_is_made_again_and_again_gets_to_stay():
    rare, kept = RareBases(), []
    for other in range(RARE_COUNT):
        rare.note(other, "a", 0)
    for now in range(0, 1000 * RARE_USES, 1000):
        rare.note("wanted", "a", now)
        kept.append(not rare.to_drop({"wanted": 2 * RARE_BYTES}, now + 999))
    assert kept == [False] * (RARE_USES - 1) + [True]


def add(bases, tenant, memory_mib):
    record = BaseRecord(template="base", tenant=tenant, spec={"shape": {"memory_mib": memory_mib}})
    folder = bases.settings.home.path / str(memory_mib)
    folder.mkdir()
    (folder / layout.RECORD).touch()
    bases._keep(BootSource(folder, record.spec), record)
    return folder


async def test_odd_sizes_evict_only_their_tenants_own_and_none_in_use(tmp_path):
    async with Tasks() as tasks:
        bases = Bases(parse_settings(Home(tmp_path), "", {}), *[None] * 4, tasks, None, None)
        await bases.drop_outdated()
        usual, odd = add(bases, "quiet", 512), add(bases, "busy", 1000)
        async with bases.use("base", Shape(memory_mib=1000), "busy"):
            for size in range(MAX_BASES):
                add(bases, "busy", 1001 + size)
            assert usual in {base.folder for base in bases} and len(list(bases)) == MAX_BASES
            with pytest.raises(CaissonError, match="not prepared"):
                await bases.use("base", Shape(memory_mib=1000), "busy").__aenter__()
            # The base that was evicted after it is gone already.
            while (tmp_path / "1001").exists():
                await asyncio.sleep(0.01)
            assert odd.exists()
        while odd.exists():
            await asyncio.sleep(0.01)


async def test_a_base_is_dropped_for_silence_only_twice_in_a_row(tmp_path):
    async def silent_start():
        with pytest.raises(CaissonError) as failure:
            async with bases.use("base", Shape(memory_mib=512), ""):
                raise LaunchError(Reason.GUEST_FAULT, "no answer")
        return failure.value.reason

    async with Tasks() as tasks:
        bases = Bases(parse_settings(Home(tmp_path), "", {}), *[None] * 4, tasks, None, None)
        await bases.drop_outdated()
        add(bases, "", 512)
        assert await silent_start() == Reason.GUEST_FAULT
        async with bases.use("base", Shape(memory_mib=512), ""):
            pass
        assert await silent_start() == Reason.GUEST_FAULT and list(bases)
        assert await silent_start() == Reason.TEMPLATE_NOT_READY and not list(bases)
