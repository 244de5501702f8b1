import time

import pytest
from prometheus_client import REGISTRY

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings
from caisson_vmm.store.open import open_bucket


def opened(tmp_path, table, env, **options):
    return open_bucket(Settings(home=Home(tmp_path), store=table), environment=env, **options)


@pytest.fixture(params=["folder", "s3"])
def bucket(request, tmp_path, seaweedfs):
    return opened(tmp_path, seaweedfs.settings() if request.param == "s3" else {}, seaweedfs.env)


def test_both_kinds_of_bucket_behave_alike(bucket):
    assert (bucket.get("a/b"), bucket.stat("a/b"), list(bucket.list("a"))) == (None, None, [])
    assert not bucket.copy("a/b", "a/c")
    bucket.delete("a/b")
    for key, data in {"a/b": b"old", "a/empty": b"", "ab/c": b"beside"}.items():
        bucket.put(key, data)
    bucket.put("a/b", b"newer")
    assert bucket.copy("a/b", "a/deep/er")
    assert {e.key: e.size for e in bucket.list("a")} == {"a/b": 5, "a/empty": 0, "a/deep/er": 5}
    assert bucket.stat("a/b").key == "a/b" and abs(bucket.stat("a/b").modified - time.time()) < 600
    assert bucket.get("a/empty") == b"" and bucket.exists("a/empty")
    bucket.delete_all(["a/b", "a/empty", "a/never"])
    assert [e.key for e in bucket.list("a/")] == ["a/deep/er"]
    assert bucket.get("a/deep/er") == b"newer" and not bucket.exists("a/b")


def refusals(bucket):
    for call in (
        lambda: bucket.put("a/b", b"x"),
        lambda: bucket.get("a/b"),
        lambda: bucket.exists("a/b"),
        lambda: bucket.copy("a/b", "a/c"),
        lambda: bucket.delete("a/gone"),
        lambda: list(bucket.list("a")),
    ):
        with pytest.raises(CaissonError) as refused:
            call()
        assert refused.value.reason == Reason.STORE_UNAVAILABLE
        yield refused.value.message


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_a_store_that_is_away_is_never_taken_for_empty(seaweedfs, tmp_path, outage):
    table = seaweedfs.settings()
    seaweedfs.bucket(table).put("a/kept", b"kept")
    with getattr(seaweedfs, outage)():
        for message in refusals(opened(tmp_path, table, seaweedfs.env, timeout_seconds=0.3)):
            assert "does not answer" in message
    assert seaweedfs.bucket(table).get("a/kept") == b"kept"


def test_requests_are_counted_and_a_missing_key_is_no_failure(seaweedfs, tmp_path):
    def counts():
        return [
            REGISTRY.get_sample_value("caisson_store_requests_total", {"outcome": outcome})
            for outcome in ("ok", "store_unavailable")
        ]

    table, (answered, failed) = seaweedfs.settings(), counts()
    bucket = seaweedfs.bucket(table)
    bucket.put("a/kept", b"kept")
    assert (bucket.get("a/kept"), bucket.get("a/missing")) == (b"kept", None)
    assert counts() == [answered + 3, failed]
    with pytest.raises(CaissonError):
        opened(tmp_path, table, seaweedfs.env | {"AWS_SECRET_ACCESS_KEY": "mistyped"}).get("a/kept")
    assert counts() == [answered + 3, failed + 1]


def test_wrong_credentials_are_named_and_not_quoted(seaweedfs, tmp_path):
    env = seaweedfs.env | {"AWS_SECRET_ACCESS_KEY": "mistyped"}
    for message in refusals(opened(tmp_path, seaweedfs.settings(), env)):
        assert "refused this worker's credentials" in message
        assert not any(value in message for value in env.values())
