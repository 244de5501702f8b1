from hypothesis import given
from hypothesis import strategies as st

from caisson_vmm.store.buckets.s3 import should_retry

SLOW, THROTTLED = "HttpError { kind: Timeout,", "non-2xx status code: 503 Service Unavailable"
_times = st.floats(0, 10)


@given(_times, _times)
def test_only_what_is_slow_or_throttled_is_retried_and_never_for_ever(one, other):
    quiet, failing = sorted([one, other])
    for error in ("Connection refused", "status code: 403 Forbidden", "status code: 501"):
        assert not should_retry(error, failing, quiet)
    for error in (SLOW, THROTTLED):
        assert not should_retry(error, 5 + failing, quiet)
        assert not should_retry(error, 2 + failing, 2 + quiet)


def test_a_request_is_given_longer_while_others_succeed():
    for error in (SLOW, THROTTLED):
        assert should_retry(error, 4, 0.1) and not should_retry(error, 4, 4)
