import pytest

from tests.support.installation import Installation


@pytest.fixture(scope="module")
def installation():
    with Installation() as own:
        yield own
