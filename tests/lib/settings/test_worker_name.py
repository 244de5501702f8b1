from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from caisson_lib.cluster.identity import NAME
from caisson_lib.settings import SettingsError, load_settings
from caisson_lib.settings.worker_name import new_name, persistent_name


@given(st.text() | st.from_regex(r"[a-zA-Z0-9.-]{40,253}", fullmatch=True))
@example("-")
def test_any_host_gives_a_name_that_a_worker_can_have(host):
    assert NAME.fullmatch(new_name(host))


def test_services_that_start_together_agree(tmp_path):
    path = tmp_path / "home/identity/name"
    with ThreadPoolExecutor(8) as pool:
        names = set(pool.map(lambda _: persistent_name(path, "node"), range(8)))
    assert len(names) == 1
    assert list(path.parent.iterdir()) == [path]


def test_the_name_goes_with_the_data_directory(tmp_path, monkeypatch):
    def name_in(home):
        monkeypatch.setenv("CAISSON_HOME", str(tmp_path / home))
        return load_settings().worker_id

    monkeypatch.setenv("CAISSON_CLUSTER_SCHEDULER", "127.0.0.1")
    monkeypatch.setenv("CAISSON_CLUSTER_VAULT", "127.0.0.1")
    monkeypatch.setenv("CAISSON_CLUSTER_WORKER_PREFIX", "ip-10-0-1-5.ec2.internal")
    assert name_in("first").startswith("ip-10-0-1-5-")
    assert name_in("first") == name_in("first") != name_in("second")
    monkeypatch.setenv("CAISSON_VMM_WORKER_ID", "mine")
    with pytest.raises(SettingsError, match="not both"):
        load_settings()
