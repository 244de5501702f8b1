from caisson_api.clients import channels, lease_clock
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.sandbox_pb2 import RenewLeaseResponse
from caisson_proto.scheduler.v1.fleet_pb2 import TickLeasesResponse
from caisson_proto.vault.v1.authentication_pb2 import SpendCallsResponse


async def test_leases_do_not_run_while_no_key_could_be_checked(api, monkeypatch):
    async def tick(_):
        return TickLeasesResponse()

    async def down(_):
        raise CaissonError(Reason.UNAVAILABLE, "Away.")

    monkeypatch.setattr(lease_clock, "_TIMEOUT_SECONDS", 120)
    api.scheduler.script["TickLeases"] = tick
    await api.tick_leases()
    assert api.scheduler.calls["TickLeases"] == 1
    api.vault.script["GetTokenKey"] = down
    await api.tick_leases()
    assert api.scheduler.calls["TickLeases"] == 1


async def test_a_spent_rate_refuses_no_renewal(api, monkeypatch):
    async def spent(_):
        return SpendCallsResponse(granted=0, retry_after_seconds=3600)

    async def renew(_):
        return RenewLeaseResponse()

    monkeypatch.setattr(channels, "ANSWER_SECONDS", 120)
    api.keys["acme"].has_api_rate = True
    api.vault.script["SpendCalls"], api.scheduler.script["RenewLease"] = spent, renew
    key = {"x-api-key": "acme"}
    assert (await api.http.get("/v1/sandboxes/box", headers=key)).status_code == 429
    reply = await api.http.put("/v1/sandboxes/box/lease", json={"seconds": 900}, headers=key)
    assert reply.status_code == 200
