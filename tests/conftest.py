import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.needs"]

# Seeded, and free of deadlines, so that a busy machine cannot change a result.
settings.register_profile(
    "caisson",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("caisson")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Beside a failure, shows what the services of the test's fixtures complained of."""
    report = yield
    if report.failed:
        fixtures = (getattr(item, "funcargs", None) or {}).values()
        having = [each for each in fixtures if callable(getattr(type(each), "complaints", None))]
        for text in {each.complaints() for each in having}:
            report.sections.append(("services' logs", text))
    return report
