"""A resize that its own worker cannot take."""

from tests.support.installation import wait_for
from tests.support.size import only_full
from tests.system.cluster.probes import create_on
from tests.system.lifecycle.host import MARK_FILES, mark, marks
from tests.system.lifecycle.resizing import has_disk, seen


@only_full
def test_more_memory_than_its_worker_has_left_moves_it_with_files_volume_and_secret(cluster):
    client, one, two = cluster.client, *cluster.workers.values()
    client.volumes.create("resized", size=64)
    client.secrets.set("RESIZED", "resized-secret-value", hosts=["api.test"])
    options = {"allow": ["api.test"], "secrets": ["RESIZED"], "volumes": {"/data": "resized"}}
    box = create_on(cluster, "one", reserve_memory=True, **options)
    neighbour = create_on(cluster, "one", memory=1024, reserve_memory=True)
    paths = [MARK_FILES[0], "/data/mark"]
    written = mark(box, paths)

    box.resize(memory=1200, disk=128, cold=True)
    assert seen(box)[1] > 1024 and has_disk(box, 128) and marks(box, paths) == {written}
    wait_for(lambda: one.sandbox_ids() == {neighbour.id}, "the old VM to go")
    assert two.sandbox_ids() == {box.id}
    box.run('curl -fsS https://api.test/resized -H "Authorization: Bearer $RESIZED"', check=True)
    assert cluster.internet.ledger.saw("Bearer resized-secret-value")
