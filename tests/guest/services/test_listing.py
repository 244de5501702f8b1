from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.services.processes.process import shorten
from caisson_proto.api.v1.process_pb2 import Process


@given(st.lists(st.text()), st.integers(0, 300))
def test_a_shortened_command_fits(argv, limit):
    short = shorten(argv, limit)
    assert Process(argv=short).ByteSize() <= limit + 8
    assert short == argv or (short[-1].endswith("...") and short[:-1] == argv[: len(short) - 1])
