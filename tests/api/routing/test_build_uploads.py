import random

import pytest

from caisson_api.model.tokens import Claim, Purpose, derive
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import within
from caisson_lib.rpc.caller import current_caller
from caisson_proto.scheduler.v1.fleet_pb2 import LocateUploadResponse
from caisson_proto.vmm.v1.builder_pb2 import StoreUploadResponse

NATIVE = "/v1/templates/app/uploads/files"
TOKEN = derive(bytes(32), Purpose.UPLOAD, Claim(f"app.{2**40}.files", "root"))
E2B = f"/templates/app/files/files?token={TOKEN}"
DATA = random.Random(0).randbytes(9 << 20)


def refusing(reason):
    async def refuse(requests):
        raise CaissonError(reason, "No.")

    return refuse


@pytest.fixture
def stored(api):
    """What the workers have been sent for the template `app`, which belongs to acme."""
    parts = []

    async def locate(request):
        if request.template != "app" or not within("acme", current_caller().scope):
            raise CaissonError(Reason.TEMPLATE_NOT_FOUND, "No such template.")
        return LocateUploadResponse(addresses=map(api.address_of, ["one", "two"]), scope="acme")

    async def store(requests):
        parts.extend([request async for request in requests])
        return StoreUploadResponse()

    api.scheduler.script["LocateUpload"] = locate
    api.one.script["StoreUpload"] = api.two.script["StoreUpload"] = store
    return parts


@pytest.mark.parametrize("path", [NATIVE, E2B], ids=["native", "E2B"])
async def test_the_bytes_go_to_a_worker_and_the_scheduler_only_says_which(api, stored, path):
    assert (await api.http.put(path, content=DATA)).is_success
    assert api.scheduler.calls == {"LocateUpload": 1}
    assert (stored[0].scope, stored[0].name, stored[-1].last) == ("acme", "files", True)
    assert b"".join(part.data for part in stored) == DATA


async def test_another_tenants_upload_reaches_no_worker(api, stored):
    reply = await api.http.put(NATIVE, content=b"x", headers={"x-api-key": "acme-labs"})
    assert reply.json()["reason"] == "ERROR_REASON_TEMPLATE_NOT_FOUND"
    assert not api.one.calls and not api.two.calls


async def test_a_workers_error_is_the_callers(api, stored):
    api.one.script["StoreUpload"] = refusing(Reason.DISK_FULL)
    assert (await api.http.put(NATIVE, content=b"x")).status_code == 507
    assert not stored


async def test_workers_of_an_earlier_release_are_passed_over(api, stored):
    api.one.script["StoreUpload"] = refusing(Reason.PERMISSION_DENIED)
    assert (await api.http.put(NATIVE, content=DATA[: 3 << 20])).is_success
    assert b"".join(part.data for part in stored) == DATA[: 3 << 20]

    api.two.script["StoreUpload"] = refusing(Reason.PERMISSION_DENIED)
    reply = await api.http.put(NATIVE, content=b"x")
    assert reply.status_code == 503 and "Upgrade the workers" in reply.text
