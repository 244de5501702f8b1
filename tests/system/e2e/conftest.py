import pytest

from tests.support.installation import Installation


@pytest.fixture(scope="session")
def installation(needs_vm):
    """The installation that tests share, and that the SDK finds by itself. Leave it running."""
    with Installation() as shared, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAISSON_URL", shared.url)
        patch.setenv("CAISSON_API_KEY", shared.api_key)
        yield shared
