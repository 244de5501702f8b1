from caisson_lib.base.errors import Reason
from tests.scheduler.cluster import refused


async def test_ingress_is_private_until_asked_and_changes_field_by_field(scheduler):
    assert not (await scheduler.create()).ingress.public
    box = await scheduler.create(ingress={"public": True, "host_header": "localhost:${PORT}"})
    (fork,) = await scheduler.fork(box)
    assert (fork.ingress.public, fork.ingress.host_header) == (False, "localhost:${PORT}")
    assert (await scheduler.fork(box, ingress={"public": True}))[0].ingress == box.ingress
    snapshot = await scheduler.snapshot(box)
    assert not (await scheduler.create(template=snapshot.id)).ingress.public
    assert not (await scheduler.do("Rollback", fork, snapshot=snapshot.id)).ingress.public

    assert (await scheduler.do("Update", box, timers={})).ingress == box.ingress
    await scheduler.do("Update", box, ingress={"public": False})
    ingress = (await scheduler.do("Get", box)).ingress
    assert (ingress.public, ingress.host_header) == (False, "localhost:${PORT}")
    for host in ("a\r\nb: c", "a\n", "a b", "${HOST}"):
        with refused(Reason.INVALID_ARGUMENT, "host_header"):
            await scheduler.do("Update", box, ingress={"host_header": host})
