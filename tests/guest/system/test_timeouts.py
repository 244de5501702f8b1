"""On a loop whose clock the test moves, and can make jump as a pause does."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.system import timeouts

STEP = 1 / 16
MOST_PER_SLEEP = timeouts.TICK_SECONDS + timeouts.MAX_LATE_SECONDS


class Loop(asyncio.SelectorEventLoop):
    now = 0

    def time(self):
        return self.now


async def advance(seconds):
    asyncio.get_running_loop().now += seconds
    for _ in range(4):
        await asyncio.sleep(0)


def run(coroutine):
    with asyncio.Runner(loop_factory=Loop) as runner:
        return runner.run(coroutine)


@given(st.integers(1, 80), st.dictionaries(st.integers(0, 80), st.integers(1, 9999), max_size=3))
def test_only_time_awake_counts(steps, sleeps):
    async def awake_until_expiry():
        expired, step = [], 0
        timeouts.Timer(steps * STEP, lambda: expired.append(True))
        while not expired:
            await advance(STEP + sleeps.get(step, 0))
            step += 1
        return step

    assert steps - len(sleeps) * MOST_PER_SLEEP / STEP <= run(awake_until_expiry()) <= steps


def test_a_timer_stands_still_while_commands_are_frozen():
    async def scenario():
        thawed, expired = asyncio.Event(), []
        timeouts.Timer(1, lambda: expired.append(True), thawed.is_set)
        for _ in range(20):
            await advance(0.5)
        assert not expired
        thawed.set()
        for _ in range(2):
            await advance(0.5)
        assert expired

    run(scenario())


def test_a_block_outlasts_a_sleep_and_then_times_out():
    async def scenario():
        async with timeouts.timeout(5) as timer:
            await advance(3600)
        assert timer.remaining == 5 - MOST_PER_SLEEP
        with pytest.raises(TimeoutError):
            async with timeouts.timeout(timer.remaining):
                for _ in range(10):
                    await advance(0.5)

    run(scenario())
