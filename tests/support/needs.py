"""What a test needs of the machine. Each need is a marker, which pyproject.toml describes.

A fixture passes a need on to its tests by taking the fixture `needs_NAME`. A test that starts a
part by itself is marked by hand. The parts call `uses`, so a missing marker fails the test.
"""

import pytest

NEEDS = ("root", "postgres", "download", "vm", "browser", "firecracker", "systemd")
# An installation has a PostgreSQL and makes namespaces, and its images come from Debian.
_IMPLIED_BY_VM = {"root", "postgres", "download"}

_running = None


def needs_of(item):
    return {marker.name for marker in item.iter_markers()} & set(NEEDS)


def uses(need):
    """Fails the running test, if there is one, unless it is marked with this need."""
    if _running and need not in needs_of(_running):
        pytest.fail(
            f"This test needs `{need}` and does not say so. Mark it with `pytest.mark.{need}`, "
            f"or have the fixture that starts this part take the fixture `needs_{need}`."
        )


def _fixture(need):
    return pytest.fixture(lambda: None, scope="session", name=f"needs_{need}")


globals().update({f"needs_{need}": _fixture(need) for need in NEEDS})


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marked = needs_of(item)
        needs = marked | {need for need in NEEDS if f"needs_{need}" in item.fixturenames}
        if "vm" in needs:
            needs |= _IMPLIED_BY_VM
        for need in needs - marked:
            item.add_marker(need)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    global _running
    _running = item
    try:
        return (yield)
    finally:
        _running = None
