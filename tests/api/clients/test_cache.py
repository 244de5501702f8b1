"""The cache on a simulated clock, under random callers, invalidations and failures."""

import asyncio
import itertools
import math
import selectors
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_api.clients import cache as module
from caisson_api.clients.cache import REFUSAL_SECONDS, Cache, CachePolicy
from caisson_lib.base.errors import CaissonError, Reason

FRESH, TIMEOUT, STALE = 1, 2, 16
REFUSED, DOWN = Reason.UNAUTHENTICATED, Reason.UNAVAILABLE


class Clock(selectors.DefaultSelector):
    """Jumps to the next timer instead of waiting for it."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "a caller waits for ever"
        self.now += timeout
        return []


def simulate(scenario, size=8):
    clock = Clock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    cache = Cache(CachePolicy(size, FRESH, STALE, lambda: TIMEOUT, REFUSED))
    try:
        with patch.object(module, "time", SimpleNamespace(monotonic=loop.time)):
            return loop.run_until_complete(scenario(cache))
    finally:
        loop.run_until_complete(cache.aclose())
        loop.close()


def now():
    return asyncio.get_running_loop().time()


_order = itertools.count()


def moment():
    """Tells apart what happens at the same time."""
    return SimpleNamespace(time=now(), order=next(_order))


NEVER = SimpleNamespace(time=math.inf, order=math.inf)


@dataclass(eq=False)
class Question:
    key: object
    error: int | None
    began: SimpleNamespace
    ended: SimpleNamespace


class Source:
    """Its answer is the question itself, so that a test can tell how old an answer is."""

    def __init__(self):
        self.questions = []

    def load(self, key, seconds=0.25, error=None):
        async def answer():
            self.questions.append(question := Question(key, error, moment(), NEVER))
            await asyncio.sleep(seconds)
            question.ended = moment()
            if error:
                raise CaissonError(error, "No.")
            return question

        return answer


keys = st.sampled_from("aab")
gets = st.fixed_dictionaries(
    {
        "key": keys,
        "seconds": st.sampled_from([0.25, 0.25, 1.5, 3, 10]),
        "error": st.sampled_from([None, None, DOWN, REFUSED]),
        "allow_stale": st.sampled_from([True, True, False]),
        "gives_up": st.sampled_from([None, None, None, 0.125, 2.5]),
    }
)
invalidations = st.tuples(st.sampled_from(["drop", "drop one", "expire"]), keys)
pauses = st.sampled_from([0, 0, 0.125, 0.5, 1, 1, 2, 12])
histories = st.lists(st.tuples(pauses, st.booleans(), gets, invalidations), min_size=6, max_size=12)


def play(history):
    source, calls, invalidated = Source(), [], []

    async def get(cache, key, seconds, error, allow_stale, gives_up):
        call = SimpleNamespace(key=key, allow_stale=allow_stale, began=moment(), answer=None)
        call.error, call.known = None, cache.peek(key)
        try:
            async with asyncio.timeout(gives_up):
                load = source.load(key, seconds, error)
                call.answer = await cache.get(key, load, allow_stale=allow_stale)
        except CaissonError as failure:
            call.error = failure.reason
        except TimeoutError:
            return
        call.ended = moment()
        calls.append(call)

    def invalidate(cache, how, key):
        invalidated.append(SimpleNamespace(how=how, key=key, at=moment()))
        if how == "expire":
            cache.expire(lambda answer: answer.key == key)
        else:
            cache.drop(lambda answer: answer.key == key, key if how == "drop one" else None)

    async def scenario(cache):
        callers = []
        await get(cache, "a", 0.25, None, True, None)

        async def probe(pause):
            """A lookup that fails at once shows what the cache holds, and does not change it."""
            await asyncio.sleep(pause)
            for key in "ab":
                callers.append(asyncio.create_task(get(cache, key, 0, DOWN, True, None)))
            await asyncio.sleep(1 / 64)

        for pause, invalidates, asked, invalidation in history:
            await probe(pause)
            callers.append(asyncio.create_task(get(cache, **asked)))
            if invalidates:
                await asyncio.sleep(1 / 64)
                invalidate(cache, *invalidation)
        for pause in (0, 0.5, 1, 2, 7):
            await probe(pause)
        await asyncio.gather(*callers)
        await asyncio.sleep(60)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    simulate(scenario)
    for call in calls:
        call.questions = [each for each in source.questions if each.key == call.key]
        call.invalidated = [each for each in invalidated if each.key == call.key]
        call.stayed = not call.invalidated and all(q.error != REFUSED for q in call.questions)
    return calls


def met_an_outage(call):
    for question in call.questions:
        if question.ended.order > call.began.order and question.began.order < call.ended.order:
            failed = question.error == DOWN and question.ended.order < call.ended.order
            silence = min(question.ended.time, call.ended.time) - question.began.time
            if failed or silence >= TIMEOUT:
                return True
    return False


def since(answer, call, invalidations):
    return [i for i in invalidations if answer.began.order < i.at.order < call.began.order]


@given(histories)
def test_an_answer_is_fresh_or_else_its_source_is_down_and_it_is_not_too_old(history):
    for call in play(history):
        if not (answer := call.answer):
            continue
        assert answer.key == call.key
        if call.began.time - answer.began.time >= FRESH or since(answer, call, call.invalidated):
            assert call.allow_stale and met_an_outage(call)
            assert call.ended.time - answer.began.time < STALE


@given(histories)
def test_what_was_dropped_refused_or_replaced_never_comes_back(history):
    for call in play(history):
        if answer := call.answer:
            assert not since(answer, call, [i for i in call.invalidated if i.how != "expire"])
            assert not any(
                later.error != DOWN and later.ended.order < call.began.order
                for later in call.questions
                if later.began.order > answer.began.order
            )


@given(histories)
def test_a_caller_with_a_usable_answer_is_served_within_the_timeout(history):
    for call in play(history):
        usable = call.known and call.began.time + TIMEOUT - call.known.began.time < STALE
        if call.allow_stale and usable and call.stayed:
            assert call.answer and call.ended.time - call.began.time <= TIMEOUT


def test_callers_share_a_lookup_though_the_first_of_them_leaves():
    async def scenario(cache):
        source = Source()
        first, *rest = [asyncio.create_task(cache.get("a", source.load("a"))) for _ in range(200)]
        await asyncio.sleep(0.125)
        first.cancel()
        assert set(await asyncio.gather(*rest)) == set(source.questions)
        assert len(source.questions) == 1

    simulate(scenario)


def test_only_the_first_callers_of_an_outage_wait_and_none_is_served_past_the_limit():
    async def scenario(cache):
        source, waits = Source(), []
        await cache.get("a", source.load("a"))
        with pytest.raises(CaissonError):
            while True:
                await asyncio.sleep(1)
                began = now()
                await cache.get("a", source.load("a", 10, DOWN))
                waits.append(now() - began)
        assert waits[0] == TIMEOUT and set(waits[1:]) == {0}
        assert STALE <= began < STALE + 1

    simulate(scenario)


def test_an_invalidation_leaves_other_answers_and_lookups_alone():
    async def scenario(cache):
        source = Source()
        await cache.get("a", source.load("a"))
        under_way = asyncio.create_task(cache.get("b", source.load("b")))
        await asyncio.sleep(0.125)
        cache.drop(lambda answer: answer.key == "c")
        await under_way
        for key in "ab":
            await cache.get(key, source.load(key))
        assert len(source.questions) == 2

    simulate(scenario)


def test_an_expired_answer_is_asked_for_again_but_still_serves_in_an_outage():
    async def scenario(cache):
        source = Source()
        old = await cache.get("a", source.load("a"))
        cache.expire(lambda _: True)
        assert await cache.get("a", source.load("a", 0, DOWN)) is old
        assert await cache.get("a", source.load("a", 0)) is source.questions[2]

    simulate(scenario)


def test_a_slow_answer_does_not_undo_a_later_refusal():
    async def scenario(cache):
        source = Source()
        slow = asyncio.create_task(cache.get("a", source.load("a", 5)))
        await asyncio.sleep(2 * FRESH)
        with pytest.raises(CaissonError):
            await cache.get("a", source.load("a", 0, REFUSED))
        await slow
        assert cache.peek("a") is None

    simulate(scenario)


def test_refusals_are_cached_briefly_and_evict_no_answer():
    async def scenario(cache):
        source = Source()

        async def refuse(key):
            with pytest.raises(CaissonError):
                await cache.get(key, source.load(key, 0, REFUSED))

        good = await cache.get("good", source.load("good"))
        for key in (*range(100), 99, 98):
            await refuse(key)
        assert len(source.questions) == 101 and cache.peek("good") is good
        await refuse(0)
        await asyncio.sleep(REFUSAL_SECONDS)
        await refuse(99)
        assert len(source.questions) == 103

    simulate(scenario, size=4)


def test_the_least_recently_used_answer_makes_room():
    async def scenario(cache):
        for key in "abcad":
            await cache.get(key, Source().load(key, 0))
        assert {key for key, _ in cache.items()} == set("acd")

    simulate(scenario, size=3)


def test_an_unknown_client_that_leaves_takes_the_lookup_along():
    async def scenario(cache):
        source = Source()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(cache.get("a", source.load("a", 10)), 1)
        await asyncio.sleep(60)
        assert source.questions[0].ended is NEVER

    simulate(scenario)
