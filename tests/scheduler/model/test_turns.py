from collections import Counter
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import Reason
from caisson_lib.model.scopes import tenant_of, within
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.turns import (
    WIDEN_SECONDS,
    Allowance,
    Cause,
    Demand,
    Waiter,
    decide,
    in_order,
)
from caisson_scheduler.model.worker import PlacementRequest
from tests.scheduler.model.test_placement import fleets, worker

USUAL = Shape(1, 512, 1024)
SCOPES = ("", "a", "a/x", "a/y", "b", "c")


def demand(scope="a", memory=512, count=1, **more):
    return Demand(scope, PlacementRequest(Shape(1, memory, 1024), "base"), count, **more)


def line(*demands):
    return [Waiter(str(number), each, number) for number, each in enumerate(demands)]


def quota(held=0, **most):
    names = ("sandboxes", "cpus", "memory_mib", "storage_mib")
    return Allowance(
        tuple(most.get(name) for name in names), tuple(held * (n in most) for n in names)
    )


def outcomes(waiters, workers, **allowances):
    verdicts = decide(waiters, workers, allowances)
    return [verdicts[w.id].cause or ("never" if verdicts[w.id].error else "go") for w in waiters]


demands = st.builds(
    demand, st.sampled_from(SCOPES), st.sampled_from([128, 512, 2048]), st.sampled_from([1, 1, 3])
)
lines = st.lists(demands, max_size=10).map(lambda each: line(*each))
quotas = st.dictionaries(
    st.sampled_from(SCOPES), st.builds(quota, st.integers(0, 4), sandboxes=st.integers(0, 6))
)


def going(waiters, verdicts):
    return [each for each in waiters if not verdicts[each.id].error]


@given(lines, fleets(), quotas)
def test_those_let_go_fit_the_workers_and_every_quota_together(waiters, workers, allowances):
    gone = [each.demand for each in going(waiters, decide(waiters, workers, allowances))]
    free = sum(max(w.free_memory_mib, 0) for w in workers if w.online)
    assert sum(each.memory_mib for each in gone) <= free
    for scope, (most, held) in allowances.items():
        more = sum(each.count for each in gone if within(each.scope, scope))
        assert not more or held[0] + more <= most[0]


@given(lines, fleets(), quotas, st.randoms(use_true_random=False))
def test_every_replica_reaches_the_same_verdicts(waiters, workers, allowances, random):
    def summary(given_order):
        found = decide(given_order, workers, allowances)
        return {name: (v.round, v.cause, v.taken, str(v.error)) for name, v in found.items()}

    assert summary(random.sample(waiters, len(waiters))) == summary(waiters)


@given(lines, fleets(), st.integers(1, 5))
def test_a_wait_for_a_tenants_own_quota_changes_nothing_for_others(waiters, workers, many):
    stuck = [Waiter(f"stuck{n}", demand("z"), -1 - n) for n in range(many)]
    beside = outcomes(waiters + stuck, workers, z=quota(2, sandboxes=2))
    assert beside[: len(waiters)] == outcomes(waiters, workers)


@given(st.lists(demands, min_size=1, max_size=20), demands)
def test_a_newcomer_passes_neither_the_first_in_line_nor_its_own_tenants_calls(earlier, late):
    before = in_order(line(*earlier))
    after = in_order([*before, Waiter("late", late, len(earlier))])
    assert [each for each in after if each.id != "late"] == before
    passed = after[[each.id for each in after].index("late") + 1 :]
    assert before[0] not in passed
    assert tenant_of(late.scope) not in {tenant_of(each.demand.scope) for each in passed}


@given(
    st.dictionaries(st.sampled_from("abcd"), st.sampled_from([512, 2048]), min_size=2), st.data()
)
def test_busy_tenants_get_the_same_memory_however_many_calls_each_queues(sizes, data):
    numbers, waiting, served = count(), [], Counter()

    def arrive(tenant):
        number = next(numbers)
        waiting[:] = in_order(
            [*waiting, Waiter(str(number), demand(tenant, sizes[tenant]), number)]
        )

    for tenant in sizes:
        for _ in range(data.draw(st.integers(2, 15))):
            arrive(tenant)
    for _ in range(60):
        first = waiting.pop(0).demand
        served[first.scope] += first.memory_mib
        arrive(first.scope)
    assert max(served.values()) - min(served[tenant] for tenant in sizes) <= 2 * 2048


@given(st.integers(2, 7), st.integers(0, 6), st.integers(1, 3), st.randoms(use_true_random=False))
def test_a_group_is_served_amid_endless_single_creates(size, before, each_step, random):
    """Each step ends one sandbox, and brings creates of tenants never seen before."""
    running, numbers = {"p": 4, "q": 4}, count()
    waiting = [Waiter(f"early{n}", demand(f"t{n}"), next(numbers)) for n in range(before)]
    waiting.append(Waiter("group", demand("forker", count=size), next(numbers)))
    for _ in range(before + size + each_step + 1):
        workers = [worker(name, 2048, used=512 * n, sandboxes=n) for name, n in running.items()]
        verdicts = decide(waiting, workers, {})
        if not verdicts["group"].error:
            return
        for _ in going(waiting, verdicts):
            running[min(running, key=running.get)] += 1
        waiting = [replace(w, round=verdicts[w.id].round) for w in waiting if verdicts[w.id].error]
        waiting += [
            Waiter(f"n{(n := next(numbers))}", demand(f"n{n}"), n) for _ in range(each_step)
        ]
        running[random.choice([name for name, n in running.items() if n])] -= 1
    pytest.fail("the group was starved")


def test_a_large_sandbox_keeps_one_worker_at_first_and_up_to_half_as_it_waits():
    workers = [worker(name, used=used) for name, used in (("p", 3000), ("q", 3500), ("r", 3200))]
    large, small = line(demand("a", 2048), demand("b"))
    for waited, kept in ((0, {"p"}), (WIDEN_SECONDS, {"p", "r"}), (9999, {"p", "r"})):
        verdict = decide([replace(large, waited_seconds=waited), small], workers, {})[small.id]
        assert (verdict.error, verdict.taken) == (None, kept)


def test_a_call_that_no_worker_in_service_could_take_keeps_no_room():
    workers = [worker("small", 1024), replace(worker("large"), draining="drain")]
    assert outcomes(line(demand("a", 2048), demand("b")), workers) == [Cause.ROOM, "go"]


def test_a_quota_holds_up_only_later_calls_that_count_against_it():
    waiters = line(demand("a", count=2), demand("a/x"), demand("a", before=USUAL), demand("b"))
    found = outcomes(waiters, [worker()], a=quota(2, sandboxes=3))
    assert found == [Cause.QUOTA, Cause.QUOTA, "go", "go"]
    parked = line(demand(before=USUAL, prepaid=True), demand(before=USUAL))
    assert outcomes(parked, [worker()], a=quota(512, memory_mib=512)) == ["go", Cause.QUOTA]


def test_tenants_take_turns_at_a_quota_on_the_root():
    waiters = line(demand("a"), demand("a"), demand("b"))
    assert outcomes(waiters, [worker()], **{"": quota(sandboxes=2)}) == ["go", Cause.QUOTA, "go"]


def test_an_urgent_call_goes_first():
    first, second = line(demand("a"), demand("b", before=USUAL))
    found = outcomes([first, replace(second, urgent=True)], [worker(used=3584)])
    assert found == [Cause.ROOM, "go"]


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        (demand(memory=8192), Reason.IMPOSSIBLE_SIZE),
        (demand(count=17), Reason.IMPOSSIBLE_SIZE),
        (demand(count=16, beside_parent=True), Reason.IMPOSSIBLE_SIZE),
        (demand("b/x", count=4), Reason.QUOTA_EXCEEDED),
        (demand("b", count=3, beside_parent=True), Reason.QUOTA_EXCEEDED),
    ],
)
def test_what_could_never_fit_is_refused_and_holds_up_no_one(asked, reason):
    workers, allowances = [worker("p"), worker("q", online=False)], {"b": quota(sandboxes=3)}
    verdicts = decide(line(asked, demand("b")), workers, allowances)
    assert (verdicts["0"].cause, verdicts["0"].error.reason) == (None, reason)
    assert not verdicts["0"].error.retry_after and not verdicts["1"].error
    if asked.count > 1:
        (less,) = decide(line(replace(asked, count=asked.count - 1)), workers, allowances).values()
        assert less.cause or not less.error
