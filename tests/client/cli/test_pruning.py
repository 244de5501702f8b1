import random
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from caisson._model import pruning
from caisson.cli import caisson

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def prune(*arguments):
    return CliRunner().invoke(caisson, ["snapshot", "prune", *arguments])


def deleted(server):
    return [each.path.rpartition("/")[2] for each in server.received if each.method == "DELETE"]


@pytest.fixture
def stored(server):
    old = {"sandbox_id": "box1", "create_time": "2020-01-01T00:00:00Z"}
    new = {"id": "new", "sandbox_id": "box1", "create_time": datetime.now(UTC).isoformat()}
    listed = [new, old | {"id": "named", "name": "ready"}, old | {"id": "a"}, old | {"id": "b"}]
    server.on("GET /v1/snapshots", server.reply(snapshots=listed))
    server.on("DELETE /v1/snapshots/a", server.error("NOT_FOUND"))
    server.on("DELETE /v1/snapshots/b", server.reply())


def test_a_prune_deletes_what_its_dry_run_lists(server, stored):
    planned = prune("--older-than", "30d", "--dry-run")
    assert not deleted(server)
    assert prune("--older-than", "30d").stdout == planned.stdout
    assert deleted(server) == ["a", "b"]


@pytest.mark.parametrize("arguments", [[], ["--older-than", "off"], ["", "--keep", "1"]])
def test_a_prune_that_could_mean_everything_is_refused(server, stored, arguments):
    assert prune(*arguments).exit_code != 0
    assert not server.received


def test_no_prune_takes_what_a_filter_spares():
    chance = random.Random(1)
    for _ in range(200):
        snapshots = [
            SimpleNamespace(
                sandbox_id=chance.choice("ab"),
                name=chance.choice(("", "", "name")),
                salvaged=chance.random() < 0.2,
                create_time=NOW - timedelta(seconds=age),
            )
            for age in range(12)
        ]
        age, keep, named = chance.choice((None, 5)), chance.randrange(4), chance.random() < 0.5
        chosen = pruning.choose(snapshots, NOW, age, keep, named)
        for sandbox_id in "ab":
            own = [each for each in snapshots if each.sandbox_id == sandbox_id]
            open_to_it = [each for each in own if not each.salvaged and (named or not each.name)]
            assert [each for each in own if each in chosen] == [
                each for each in open_to_it[keep:] if (NOW - each.create_time).seconds > (age or -1)
            ]
