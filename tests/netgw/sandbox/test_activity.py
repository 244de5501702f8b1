from hypothesis import given
from hypothesis import strategies as st

from caisson_netgw.sandbox import activity

seconds = st.integers(1, 2 * activity.REPLY_TIMEOUT_SECONDS)


@given(seconds, seconds, st.integers(0, 2), st.integers(0, 2))
def test_only_an_awaited_answer_stops_the_idle_time(since_use, silence, requests, tunnels):
    idle = activity.idle_seconds(since_use, silence, requests, tunnels)
    awaited = requests or (tunnels and silence < activity.REPLY_TIMEOUT_SECONDS)
    assert idle == 0 if awaited else 0 < idle <= min(since_use, silence)


def test_a_silent_websocket_is_no_request(monkeypatch):
    monkeypatch.setattr(activity, "REPLY_TIMEOUT_SECONDS", 0)
    meter = activity.NetworkActivity()
    with meter.request():
        with meter.tunnel(upgraded=True):
            assert meter.idle_seconds > 0
        assert meter.idle_seconds == 0
    assert meter.idle_seconds > 0
