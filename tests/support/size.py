"""The longest tests run small, so that CI is quick. `tests/run.sh --full` runs them in full."""

import os

_FULL = bool(os.environ.get("TESTS_AT_FULL_SIZE"))


def size(*, usual, full):
    return full if _FULL else usual
