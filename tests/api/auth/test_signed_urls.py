"""Signed URLs under a flood of bad signatures."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import httpx
import pytest

from caisson_api.auth import fair_queue, signed_urls
from caisson_api.clients import channels
from caisson_api.frontends.e2b.envd.signatures import FileQuery, signer
from caisson_api.model.tokens import Claim, Purpose, derive
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import file_pb2
from caisson_proto.scheduler.v1 import fleet_pb2

TOKEN = derive(bytes(32), Purpose.ACCESS, Claim("box", "acme"))
GOOD = {"path": "a", "signature": signer(FileQuery(path="a"), "write")(TOKEN).decode()}
BAD = GOOD | {"path": "b"}


@pytest.fixture(autouse=True)
def listed(api, monkeypatch):
    """The sandbox comes too late in the list to be tried at once."""
    monkeypatch.setattr(signed_urls, "BATCH", 2)
    monkeypatch.setattr(signed_urls, "_LIST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(fair_queue, "MAX_WAITING", 4)
    monkeypatch.setattr(channels, "ANSWER_SECONDS", 120)
    ids = ["a", "b", "c", "box", *(f"other{n}" for n in range(20))]

    async def list_ids(request):
        return fleet_pb2.ListSandboxIdsResponse(sandbox_ids=ids, key_ids=["acme"] * len(ids))

    async def note(request):
        return fleet_pb2.NoteTokenHolderResponse()

    async def write(requests):
        async for _ in requests:
            pass
        return file_pb2.WriteFileResponse()

    api.scheduler.script |= {"ListSandboxIds": list_ids, "NoteTokenHolder": note}
    api.one.script["WriteFile"] = write
    return ids


async def upload(api, query, source="127.0.0.1", **headers):
    transport = httpx.AsyncHTTPTransport(local_address=source, verify=False)
    async with httpx.AsyncClient(transport=transport, base_url=api.http.base_url) as client:
        headers["content-type"] = "application/octet-stream"
        return await client.post("/files", params=query, headers=headers, timeout=120)


@asynccontextmanager
async def flooded(api):
    """The queue of 127.0.0.1 is full, and no search goes on until the block calls `release`."""
    turn = api.signed_urls._queue.resource
    await turn.acquire()
    flood = [asyncio.create_task(upload(api, BAD)) for _ in range(fair_queue.MAX_WAITING + 1)]
    assert "Too many" in (await next(asyncio.as_completed(flood))).text
    held = [turn]
    try:
        yield lambda: held.pop().release()
    finally:
        if held:
            turn.release()
        assert sorted(reply.status_code for reply in await asyncio.gather(*flood))[-2] == 401


async def test_a_flood_refuses_only_its_own_address(api):
    async with flooded(api) as release:
        assert "Too many" in (await upload(api, GOOD)).text
        other = asyncio.create_task(upload(api, GOOD, source="127.0.0.2"))
        while len(api.signed_urls._queue._queues) < 2:
            assert not other.done()
            await asyncio.sleep(0.01)
        release()
        assert (await other).is_success


@pytest.mark.parametrize("how", ["minted here", "used before", "named by its host", "listed early"])
async def test_most_urls_never_queue(api, listed, how):
    headers = {"host": "49983-box.localhost"} if how == "named by its host" else {}
    if how == "minted here":
        await api.authenticator.admit_key({"x-api-key": "acme"})
        assert await api.signed_urls.mint("box") == TOKEN
    elif how == "used before":
        assert (await upload(api, GOOD)).is_success
    elif how == "listed early":
        listed.insert(0, "box")
    async with flooded(api):
        assert (await upload(api, GOOD, **headers)).is_success


async def test_a_long_queue_gets_no_more_turns_than_a_single_search(api):
    tried = []

    def search(client):
        return api.signed_urls.find(lambda token: tried.append(client), client)

    await asyncio.gather(*map(search, ["flood"] * 4 + ["other"]))
    until_done = list(itertools.dropwhile("flood".__eq__, reversed(tried)))
    assert until_done.count("flood") < 2 * until_done.count("other")


async def test_a_new_token_is_found_at_once_and_an_old_list_serves_in_an_outage(api, listed):
    async def down(request):
        raise CaissonError(Reason.UNAVAILABLE, "Away.")

    listed.remove("box")
    assert (await upload(api, GOOD)).status_code == 401
    listed += ["box", "last"]
    assert (await upload(api, GOOD)).is_success
    api.scheduler.script["ListSandboxIds"] = down
    last = derive(bytes(32), Purpose.ACCESS, Claim("last", "acme"))
    assert await api.signed_urls.find(last.__eq__, "") == ("last", "acme")


def test_one_hosts_addresses_are_one_client():
    assert fair_queue.client_of("2001:db8::1") == fair_queue.client_of("2001:db8::ffff:2")
    assert fair_queue.client_of("2001:db8::1") != fair_queue.client_of("2001:db8:0:1::1")
    assert fair_queue.client_of("::ffff:192.0.2.1") == fair_queue.client_of("192.0.2.1")
    assert fair_queue.client_of("::ffff:192.0.2.1") != fair_queue.client_of("::ffff:192.0.2.2")
