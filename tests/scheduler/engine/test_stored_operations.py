"""Operations that a dead scheduler of an earlier release left, in the JSON that it wrote."""

import json

import pytest

from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_scheduler.db import sandboxes
from caisson_scheduler.model.states import Verb
from caisson_scheduler.operations.verbs import VERBS
from tests.scheduler.cluster import eventually
from tests.scheduler.stand_ins import PAUSED, RUNNING

DEAD_REPLICA = 999
POLICY = Policy(allow=[{"host": "example.com"}])
MOUNT = {"volume": "v", "volume_id": "i", "revision_id": "r", "path": "/data", "read_only": False}
OBJECT = {"image_id": "object", "stored": True}
RESTORE = {"epoch": 5, "previous_worker_id": "one", **OBJECT}
MEMORY = {"placeholders": {"KEY": "p"}, "extra_mounts": [MOUNT], "cold": True}
REVISIONS = {"revisions": {"/data": "r2"}}
TIMERS = [1, 2, 0, 600, 1, 0, True]

# Every key that earlier releases read after an operation has been recorded.
KEYS = {
    "create": {"template_key": "@built", "image_id": "object", **MEMORY},
    "pause": {"min_idle_seconds": 5},
    "suspend": {"min_idle_seconds": 5, "disks_only": True, "wake_after_start": True}
    | OBJECT
    | REVISIONS,
    "resume": {"least_timeout": 300, "epoch": 5, "image_id": "object"},
    "cold_resume": RESTORE,
    "rollback": {"snapshot_id": "s", "unflushed": True, **RESTORE, **MEMORY, **REVISIONS},
    "save": {"stored": True, **REVISIONS},
    "snapshot": {"snapshot_id": "s", "snapshot_name": "n", **OBJECT}
    | {"moves_name": True, "temporary": True, "disks_only": True},
    "fork": {"fork_ids": ["a", "b"], **OBJECT},
    "update": {"policy": "", "timers": TIMERS, "ingress": [True, "app"]}
    | {"deadline": "2031-01-01T00:00:00Z", "lifetime_start": "2030-01-01T00:00:00Z"},
    "delete": {"discards_volume_changes": True, **REVISIONS},
    "recover": {"paused": True, "work_lost": "w", "salvage_object_id": "o", "salvage_id": "s"}
    | {"extra_mounts": [MOUNT], "cold": True, **RESTORE},
    "resize": {"shape": [2, 1024, 64], "previous_shape": [1, 512, 64], "grown": True}
    | {"cold": True, "reshapes": True, **RESTORE},
    "lose": {},
    "align": {},
}


@pytest.mark.parametrize("verb", list(Verb))
def test_a_record_is_written_back_as_earlier_releases_wrote_it(verb):
    written = {"id": "o", "action": verb.value, "reason": "why", **KEYS[verb]}
    record = VERBS[verb].load(sandboxes._parse_operation(json.dumps(written)))
    assert json.loads(sandboxes._dump_operation(record.dump())) == written


async def leave(cluster, scheduler, box, verb, worker_id="one", **keys):
    """Leaves an operation as if it had just begun, and waits until it has been taken over."""
    await cluster.sql(
        """UPDATE sandboxes SET operation = $2, owner = $3, turn = turn + 1, worker_id = $4
        WHERE id = $1""",
        *(box.id, json.dumps({"id": "o", "action": verb, **keys}), DEAD_REPLICA, worker_id),
    )

    async def ended():
        return not await cluster.sql("SELECT FROM sandboxes WHERE owner IS NOT NULL")

    await eventually(ended)
    return (await scheduler.kinds(box))[-1]


async def column(cluster, box, name):
    return (await cluster.sql(f"SELECT {name} FROM sandboxes WHERE id = $1", box.id))[0][0]


@pytest.mark.parametrize(
    ("verb", "keys", "event", "vm"),
    [
        ("pause", {}, "paused", PAUSED),
        ("suspend", {"disks_only": True}, "suspended", None),
        ("snapshot", {"snapshot_id": "s", "snapshot_name": "n"}, "snapshotted", RUNNING),
        (
            "fork",
            {"fork_ids": ["a"], "timers": TIMERS, "ingress": [False, ""]},
            "fork_failed",
            RUNNING,
        ),
        ("delete", {"reason": "its timeout was reached", "disks_only": True}, "deleted", None),
        ("lose", {"reason": "its VM ended"}, "lost", RUNNING),
        ("align", {}, "created", RUNNING),
    ],
)
async def test_one_on_a_running_sandbox_is_ended(cluster, scheduler, worker, verb, keys, event, vm):
    box = await scheduler.create()
    assert await leave(cluster, scheduler, box, verb, **keys) == event
    assert getattr(worker.machines.get(box.id), "state", None) == vm


@pytest.mark.parametrize(
    ("verb", "event"),
    [("resume", "resumed"), ("cold_resume", "cold_resumed"), ("rollback", "rolled_back")],
)
async def test_a_restore_is_finished(cluster, scheduler, worker, verb, event):
    box = await scheduler.create()
    worker.machines[box.id].contents = "kept"
    await scheduler.do("Suspend", box)
    keys = {"epoch": await column(cluster, box, "turn + 1")}
    keys["image_id"] = await column(cluster, box, "image_id")
    assert await leave(cluster, scheduler, box, verb, **keys) == event
    assert (worker.machines[box.id].contents, worker.machines[box.id].epoch) == (
        "kept",
        keys["epoch"],
    )


async def test_an_update_is_finished(cluster, scheduler):
    box = await scheduler.create(policy={"allow": [{"host": "old.example"}]})
    keys = {"policy": POLICY.SerializeToString().hex(), "ingress": [True, "app"]}
    assert (
        await leave(cluster, scheduler, box, "update", timers=[0, 0, 0, 600], **keys) == "updated"
    )
    box = await scheduler.do("Get", box)
    assert (box.policy, box.timers.timeout_seconds, box.ingress.host_header) == (POLICY, 600, "app")


async def test_a_save_is_finished(cluster, scheduler, worker):
    await scheduler.call("CreateVolume", name="v")
    box = await scheduler.create(volumes=[{"volume": "v", "path": "/data"}])
    worker.machines[box.id].volumes["/data"] = "written"
    await leave(cluster, scheduler, box, "save", revisions={"/data": ""})
    volume = (await scheduler.call("GetVolume", name="v")).volume
    assert worker.objects[volume.revision] == "written"


async def test_a_create_is_undone(cluster, scheduler, worker):
    box = await scheduler.create()
    await cluster.sql(
        "UPDATE sandboxes SET state = 'starting', operation = $1, owner = $2",
        *(json.dumps({"id": "o", "action": "create", "lease_seconds": 30}), DEAD_REPLICA),
    )

    async def removed():
        return box.id not in await scheduler.listed()

    await eventually(removed)
    assert not worker.machines
