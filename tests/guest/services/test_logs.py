import asyncio
import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caisson_guest.model.output_blocks import BLOCK_BYTES, SKIPPED, STDERR, STDOUT, split
from caisson_guest.model.sizing import MIB, LogBounds, bound_logs
from caisson_guest.services.processes import logs
from caisson_guest.services.processes.logs import Cursor, Log, LogPool
from caisson_guest.services.processes.spool import Spool

BOUNDS = LogBounds(each=3 * MIB, total=6 * MIB)
NOISE = random.Random(0).randbytes(128 * 1024)
CHUNK = NOISE[: logs.READ_BYTES]


def store_in(folder, full=False):
    return LogPool(BOUNDS, Spool(str(folder), keep_free_bytes=2**62 if full else 0))


async def at_rest(pool):
    while pool._saving:
        await asyncio.sleep(0.001)


async def pour(pool, log, size):
    """Writes as a process would, until it would have to wait for a reader."""
    while log.end < size:
        await at_rest(pool)
        if not (room := log.room()):
            return
        log.append(STDOUT, CHUNK[:room])
    await at_rest(pool)


async def read_all(log):
    pieces, offset = [], 0
    while offset < log.end:
        pieces += await log.read(offset, log.end)
        offset = pieces[-1].end
    return pieces


def close(pool, *each):
    for log in each:
        log.discard()
    assert (pool.cost, pool.memory) == (0, 0)


steps = st.tuples(
    st.integers(0, 2),
    st.sampled_from([STDOUT, STDERR, STDOUT, "read", "rest"]),
    st.sampled_from([1, 5000, 65536]),
    st.sampled_from([1, 30]),
)


@settings(max_examples=25, deadline=None)
@given(st.lists(steps, min_size=40, max_size=60), st.booleans())
def test_readers_get_what_was_written_or_are_told_and_the_bounds_hold(
    tmp_path_factory, steps, full
):
    async def check():
        pool = store_in(tmp_path_factory.getbasetemp(), full)
        every = [Log(pool) for _ in range(3)]
        written, kinds = [bytearray() for _ in every], [bytearray() for _ in every]
        readers = [Cursor(0) for _ in every]
        every[0].add_cursor(readers[0])

        async def read(index):
            log, reader = every[index], readers[index]
            for piece in await log.read(reader.offset, log.end):
                span = slice(reader.offset, piece.end)
                assert piece.end > reader.offset
                if piece.kind == SKIPPED:
                    assert index > 0
                else:
                    assert piece.data == written[index][span]
                    assert kinds[index][span].count(piece.kind) == len(piece.data)
                reader.offset = piece.end
            log.cursors_changed()

        for number, (index, action, size, times) in enumerate(steps):
            log = every[index]
            for _ in range(times):
                if action == "rest":
                    await at_rest(pool)
                elif action == "read":
                    if readers[index].offset < log.end:
                        await read(index)
                elif room := log.room():
                    log.append(action, data := NOISE[number : number + min(size, room)])
                    written[index] += data
                    kinds[index] += bytes([action]) * len(data)
                assert log.cost <= BOUNDS.each and pool.cost <= BOUNDS.total
                assert pool.memory <= logs.MEMORY_LIMIT + 2 * len(CHUNK)
        for index, log in enumerate(every):
            while readers[index].offset < log.end:
                await read(index)
        await at_rest(pool)
        close(pool, *every)

    asyncio.run(check())


async def test_a_log_past_its_bound_keeps_its_start_and_its_end(tmp_path):
    pool = store_in(tmp_path)
    await pour(pool, log := Log(pool), 10 * MIB)
    pieces = await read_all(log)
    assert pieces[0].kind == pieces[-1].kind == STDOUT and pieces[-1].end == 10 * MIB
    assert [piece.kind for piece in pieces].count(SKIPPED) == 1
    assert BOUNDS.each - BLOCK_BYTES <= sum(len(piece.data) for piece in pieces) <= BOUNDS.each
    assert pool.memory <= 2 * MIB and not os.listdir(tmp_path)
    close(pool, log)


async def test_long_logs_give_way_to_a_short_one(tmp_path):
    pool = store_in(tmp_path)
    result, *floods = (Log(pool) for _ in range(5))
    result.append(STDOUT, b"result")
    result.delivered = True
    for flood in floods:
        await pour(pool, flood, 4 * MIB)
    assert [piece.data for piece in await read_all(result)] == [b"result"]
    assert min(flood.cost for flood in floods) >= MIB and pool.cost <= BOUNDS.total
    close(pool, result, *floods)


@pytest.mark.parametrize("how", ["reads", "leaves", "expires"])
async def test_a_process_waits_only_for_a_reader_that_is_there(tmp_path, monkeypatch, how):
    monkeypatch.setattr(logs, "_RETRY_SECONDS", 0.001)
    log = Log(pool := store_in(tmp_path))
    log.add_cursor(cursor := Cursor(0))
    await pour(pool, log, 10 * MIB)
    assert log.end == logs.LEAD_BYTES
    log.when_room((woken := asyncio.Event()).set)
    if how == "reads":
        cursor.offset = log.end
        log.cursors_changed()
    elif how == "leaves":
        log.remove_cursor(cursor)
    else:
        cursor.expires = 0
    await asyncio.wait_for(woken.wait(), 30)


async def test_a_disk_that_hangs_holds_up_only_long_output(tmp_path):
    pool = store_in(tmp_path)
    pool.spool.save = lambda *_: None
    floods = [Log(pool), Log(pool)]
    for flood in floods * 100:
        if room := flood.room():
            flood.append(STDOUT, CHUNK[:room])
    assert not any(flood.room() for flood in floods) and pool.memory == logs.MEMORY_LIMIT
    assert Log(pool).room() == logs.SMALL_BYTES


async def test_a_file_that_was_emptied_reads_as_cut(tmp_path):
    pool = store_in(tmp_path)
    await pour(pool, log := Log(pool), 3 * MIB)
    os.ftruncate(log.blocks[0].file, 0)
    pieces = await read_all(log)
    assert sum(len(piece.data) for piece in pieces) == 3 * MIB - BLOCK_BYTES
    assert pieces[0].kind == SKIPPED
    close(pool, log)


@given(st.lists(st.integers(0, 40)), st.integers(0, 20), st.binary(max_size=20))
def test_damaged_switches_lose_no_data(switches, offset, data):
    assert b"".join(piece.data for piece in split(0, switches, offset, data)) == data


def test_the_bounds_follow_the_disk():
    assert bound_logs(2**40) == (32 * MIB, 256 * MIB)
    assert bound_logs(64 * MIB) == (2 * MIB, 4 * MIB)
