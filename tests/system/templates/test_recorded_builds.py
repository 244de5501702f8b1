"""A build that is recorded can be made again while every host is away."""

import pytest

from caisson import errors
from tests.support.size import only_full
from tests.support.testbed.installs import hosts_away
from tests.system.templates.building import build, cached_steps

pytestmark = only_full
DOCKERFILE = "FROM template:base\nRUN curl -fsS -o /got https://notes.test/built\n"


def test_a_build_is_recorded_and_replayed(product, tmp_path):
    client, pages = product.client, product.internet.pages
    (tmp_path / "Dockerfile").write_text(DOCKERFILE)
    pages.publish("/built", b"as recorded", "text/plain")
    build(client, "pinned", tmp_path, allow="notes.test", record="built")
    pages.publish("/built", b"changed since", "text/plain")
    with hosts_away(product.internet):
        assert not cached_steps(
            build(client, "again", tmp_path, allow="notes.test", replay="built")
        )
    with product.sandbox("again") as box:
        assert box.files.read_text("/got") == "as recorded"
    assert "Answered from a recording." in [record.reason for record in client.audit.records()]
    for name in ("pinned", "again"):
        client.templates.delete(name)


def test_a_step_that_misses_fails_the_build(product, tmp_path):
    (tmp_path / "Dockerfile").write_text(DOCKERFILE)
    with product.sandbox(record="empty"), pytest.raises(errors.TemplateBuildFailedError):
        build(product.client, "missing", tmp_path, allow="notes.test", replay="empty")
    assert "replay" in [record.rule for record in product.client.audit.records()]
