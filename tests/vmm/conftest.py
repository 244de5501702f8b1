import pytest

from tests.support.installation import Installation


@pytest.fixture(scope="module")
def installation(needs_vm):
    with Installation() as own:
        yield own
