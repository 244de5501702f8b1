import pytest

from tests.support.gateway import Guest, running_rig
from tests.support.postgres import postgres  # noqa: F401
from tests.support.testbed.internet import small_internet


@pytest.fixture(scope="session")
def rig(postgres, tmp_path_factory, needs_root):  # noqa: F811
    with (
        small_internet() as internet,
        running_rig(internet, tmp_path_factory.mktemp("gateway"), postgres.new_database()) as rig,
    ):
        yield rig


@pytest.fixture
def guest(rig):
    """Makes guests, and fails the test if netgw logged an error of its own."""
    made = []
    logged = rig.netgw.log.stat().st_size

    def make(*allow, **options):
        made.append(Guest(rig, *allow, **options))
        return made[-1]

    yield make
    for each in made:
        rig.netgw.DeleteNetwork(sandbox_id=each.id)
    log = rig.netgw.log.read_text()[logged:]
    assert '"level": "error"' not in log and "Traceback" not in log, log
    assert not any(each.value in log for each in made)
