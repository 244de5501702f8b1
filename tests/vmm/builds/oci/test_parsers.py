"""What a pull makes of a registry's headers."""

from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

from hypothesis import example, given
from hypothesis import strategies as st

from caisson_vmm.builds.oci import retries
from caisson_vmm.builds.oci.endpoint import parse_challenge
from caisson_vmm.builds.oci.exchange import body_start

NOW = datetime(2030, 1, 1, tzinfo=UTC)


@given(st.integers(0, 10**8))
def test_retry_after_is_seconds_or_a_date(seconds):
    date = format_datetime(NOW + timedelta(seconds=seconds), usegmt=True)
    assert retries.parse_retry_after(f" {seconds}", NOW) == seconds
    assert retries.parse_retry_after(date, NOW) == seconds


@given(st.text())
@example("9" * 5000)
@example("nan")
@example("Mon, 01 Jan 1990 00:00:00 GMT")
@example("Mon, 01 Jan 99999999999999999999 00:00:00 -0000")
def test_no_retry_after_holds_a_build_for_long(header):
    error = retries.PullError("", transient=True, wait=retries.parse_retry_after(header, NOW))
    assert not error.transient or 0 <= error.wait <= retries.MAX_RETRY_AFTER_SECONDS


@given(st.floats(0, 60), st.floats(0, 1))
def test_pauses_grow_and_end(wait, jitter):
    *pauses, end = (retries.next_pause(n, wait, jitter) for n in range(retries.MAX_PAUSES + 1))
    assert end is None and pauses == sorted(pauses)
    assert wait <= pauses[0] > 0 and pauses[-1] <= 60


@given(st.integers(0, 1 << 60), st.text())
def test_a_body_starts_where_content_range_says(start, junk):
    assert body_start(206, f"bytes {start}-{start + 1}/*") == start
    assert body_start(200, f"x{junk}") == 0
    assert body_start(206, f"x{junk}") is None


@given(st.text("abc,:/= ", min_size=1), st.text())
def test_a_challenge_keeps_what_is_quoted(realm, junk):
    header = f'Bearer Realm="{realm}",service=hub'
    assert parse_challenge(header) == ("bearer", {"realm": realm, "service": "hub"})
    parse_challenge(f"Bearer {junk}")
