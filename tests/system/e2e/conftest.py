import pytest

from tests.support.installation import Installation


@pytest.fixture(scope="session")
def installation():
    """The installation that tests share, and that the SDK finds by itself. Leave it running."""
    with Installation() as shared, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAISSON_URL", shared.url)
        patch.setenv("CAISSON_API_KEY", shared.api_key)
        yield shared


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Shows what the services complained of beside a failure."""
    report = yield
    if report.failed:
        for value in getattr(item, "funcargs", {}).values():
            if isinstance(value, Installation):
                report.sections.append(("services' logs", value.complaints()))
    return report
