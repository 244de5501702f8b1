import json
import logging

from hypothesis import given
from hypothesis import strategies as st

from caisson_netgw.broker.proxy_log import parse_line

VALUES = st.recursive(st.none() | st.text(max_size=4), st.lists, max_leaves=3)
KEYS = st.sampled_from(["level", "message", "name"])


def test_a_line_keeps_its_level_and_fields():
    line = b'{"time": "t", "level": "warning", "message": "m", "sandbox": "s"}'
    assert parse_line(line) == (logging.WARNING, "m", {"sandbox": "s"})


@given(st.binary() | (VALUES | st.dictionaries(KEYS, VALUES)).map(lambda v: json.dumps(v).encode()))
def test_any_other_line_is_an_error(line):
    level, message, _ = parse_line(line)
    assert level == logging.ERROR and isinstance(message, str)
