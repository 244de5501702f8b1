from hypothesis import given
from hypothesis import strategies as st

from caisson_proto.guest.v1.agent_pb2 import PingResponse
from caisson_vmm.machines.activity import FINISH_SECONDS, GuestCall
from caisson_vmm.machines.oom_kills import SPACING_SECONDS, OomKills, OomReports
from caisson_vmm.model.idle import CallKind, after_client, idle_seconds, is_working

moments = st.integers(0, 1000)


@given(moments, moments, moments)
def test_a_running_guest_is_idle_only_for_as_long_as_was_measured(used, measured, later):
    now = max(used, measured) + later
    idle = idle_seconds(now, used, measured, running=True, in_use=False)
    assert used + idle == max(used, measured)
    assert idle_seconds(now, used, measured, running=True, in_use=True) == 0
    assert idle_seconds(now, used, measured, running=False, in_use=True) == now - used


def test_the_agents_own_work_is_none_and_one_busy_cpu_of_many_is():
    assert not is_working(PingResponse(cpu_permille=200, commands_cpu_permille=0), 1)
    assert is_working(PingResponse(cpu_permille=900, commands_cpu_permille=0), 1)
    assert is_working(PingResponse(cpu_permille=31, commands_cpu_permille=1000), 32)
    assert is_working(PingResponse(cpu_permille=31), 32)
    assert not is_working(PingResponse(cpu_permille=31), 1)


@given(st.sampled_from(CallKind), moments, moments)
def test_no_call_holds_up_a_stop_for_long(kind, since, asked_at):
    assert GuestCall(kind, since=since).delays_stop_until(asked_at) <= asked_at + FINISH_SECONDS


@given(st.booleans(), st.booleans())
def test_a_client_that_spoke_last_is_use_for_a_time_and_a_pong_undoes_no_pause(answered, paused):
    call = GuestCall(CallKind.PASSIVE)
    call.update(*after_client(answered, paused))
    assert call.is_use
    assert call.must_finish == (paused or not answered)
    call.since -= 3600
    assert not (call.is_use or call.must_finish)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 2**32 - 1))))
def test_a_guest_causes_one_report_a_minute_at_most(claims):
    kills, now, times = OomKills("a"), 0, []
    for seconds, count in claims:
        now += seconds
        kills.note(count)
        if kills.take(now):
            times.append(now)
    assert bool(times) == any(count for _, count in claims)
    assert len(times) <= now // SPACING_SECONDS + 1


def test_a_report_outlives_its_machine_and_a_failed_heartbeat():
    kills, reports = OomKills("a"), OomReports()
    assert not reports.collect([kills])
    kills.note(2)
    (report,) = reports.collect([])
    assert (report.sandbox_id, report.count) == ("a", 2)
    assert reports.collect([]) == [report]
    reports.sent()
    assert not reports.collect([])
