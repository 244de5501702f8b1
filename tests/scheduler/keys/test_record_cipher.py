"""Variables and build logs in the database."""

import json

from caisson_lib.base.errors import Reason
from caisson_proto.api.v1.build_pb2 import BuildLogLine
from tests.scheduler.cluster import eventually, refused

MARKER = "marker-of-a-value"
ENV = {"A": MARKER}


async def tables_with_marker(cluster):
    found = set()
    for (name,) in await cluster.sql(
        "SELECT tablename FROM pg_tables WHERE schemaname = 'scheduler'"
    ):
        rows = "".join(row[0] for row in await cluster.sql(f"SELECT t::text FROM {name} t"))
        if MARKER in rows or MARKER.encode().hex() in rows:
            found.add(name)
    return found


def env_of(worker, box):
    return dict(worker.machines[box.id].binding.env)


async def test_variables_reach_every_copy_and_no_table(cluster, scheduler, worker):
    box = await scheduler.create(caller="acme", env=ENV, idempotency_key="k")
    snapshot = await scheduler.snapshot(box)
    await scheduler.call("RotateDataKey", scope="acme")
    await scheduler.do("Suspend", box)
    await scheduler.restart()
    await scheduler.do("Resume", box)
    (fork,) = await scheduler.fork(box)
    copy = await scheduler.create(template=snapshot.id, scope="rival", env={"B": "2"})
    assert [env_of(worker, each) for each in (box, fork, copy)] == [ENV, ENV, ENV | {"B": "2"}]
    assert await tables_with_marker(cluster) == set()
    await scheduler.create(labels=ENV)
    assert await tables_with_marker(cluster) == {"sandboxes"}


async def test_variables_that_were_moved_to_another_scope_do_not_open(cluster, scheduler, worker):
    await scheduler.create(caller="acme", env=ENV)
    own, other = await scheduler.create(caller="acme"), await scheduler.create(caller="rival")
    for box in (own, other):
        await scheduler.do("Suspend", box)
    await cluster.sql("UPDATE sandboxes SET env = (SELECT env FROM sandboxes WHERE env <> '{}')")
    with refused(Reason.INTERNAL, "env of scope rival was altered"):
        await scheduler.do("Resume", other)
    assert env_of(worker, await scheduler.do("Resume", own)) == ENV


async def test_what_an_earlier_release_stored_opens_and_is_encrypted(cluster, scheduler, worker):
    box = await scheduler.create(caller="acme")
    snapshot = await scheduler.snapshot(box)
    build = (await scheduler.call("CreateBuild", caller="acme", template="mine")).build
    lines = [BuildLogLine(step="1", text=f"{MARKER} {number}") for number in range(600)]

    async def everything_opens():
        pages = scheduler.stream("ReadBuildLog", build_id=build.id)
        assert [line async for page in pages for line in page.lines] == lines
        copies = [await scheduler.create(template=snapshot.id), *await scheduler.fork(box)]
        assert [env_of(worker, each) for each in copies] == [ENV, ENV]

    async def none_is_plain():
        return not await tables_with_marker(cluster)

    await scheduler.stop()
    for table in ("sandboxes", "snapshots"):
        await cluster.sql(f"UPDATE {table} SET env = $1", json.dumps(ENV))
    await cluster.sql(
        """INSERT INTO build_lines SELECT $1, number - 1, line
        FROM unnest($2::bytea[]) WITH ORDINALITY AS _ (line, number)""",
        *(build.id, [line.SerializeToString() for line in lines]),
    )
    assert await tables_with_marker(cluster) == {"sandboxes", "snapshots", "build_lines"}
    cluster.vault.fail("MakeDataKey", Reason.UNAVAILABLE)
    await scheduler.start()
    await everything_opens()
    await scheduler.restart()
    await eventually(none_is_plain)
    await everything_opens()
