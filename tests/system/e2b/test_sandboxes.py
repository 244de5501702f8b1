"""Creating, listing and ending sandboxes, and the errors of the control plane."""

import datetime
import uuid

import pytest

from tests.support.e2b_clients.running import scenario


async def listed(e2b, limit=None, order=None, **query):
    """The ids on each page."""
    ordering = {"order": order} if order else {}
    paginator, pages = e2b.Sandbox.list(e2b.SandboxQuery(**query), limit=limit, **ordering), []
    while paginator.has_next:
        pages.append([info.sandbox_id for info in await paginator.next_items()])
    return pages


@scenario
async def test_errors_are_the_sdks_own(e2b, sandbox_id):
    assert (await e2b.Sandbox.connect(sandbox_id)).sandbox_id == sandbox_id
    with pytest.raises(e2b.AuthenticationException):
        await e2b.Sandbox.connect(sandbox_id, api_key="e2b_" + "0" * 40)
    for call in ("connect", "get_info", "get_metrics", "pause", "create_snapshot"):
        with pytest.raises(e2b.SandboxException, match=r"nothing"):
            await getattr(e2b.Sandbox, call)("nothing")
    with pytest.raises(e2b.SandboxNotFoundException):
        await e2b.Sandbox.set_timeout("nothing", 5)
    with pytest.raises(e2b.SandboxException, match=r"404.*no-such-template"):
        await e2b.Sandbox.create("no-such-template")
    assert await e2b.Sandbox.kill("nothing") is False
    assert await e2b.Sandbox.delete_snapshot("nothing") is False


@scenario
async def test_from_create_to_kill(e2b, sandbox_id):
    metadata = {"run": str(uuid.uuid4()), "k k=%41": "a&b=c+d %2F é"}
    box = await e2b.Sandbox.create(timeout=900, metadata=metadata)
    info = await box.get_info()
    assert (info.template_id, info.metadata, info.state) == ("base", metadata, "running")
    assert (info.cpu_count, info.memory_mb) == (1, 512)
    assert 900 <= (info.end_at - info.started_at).total_seconds() < 1200
    assert await listed(e2b, metadata=metadata) == [[box.sandbox_id]]
    assert await listed(e2b, metadata=metadata | {"run": "another"}) == [[]]
    assert await listed(e2b, metadata=metadata, state=[e2b.SandboxState.PAUSED]) == [[]]
    pages = await listed(e2b, limit=1)
    assert pages[0] == [box.sandbox_id] and [sandbox_id] in pages
    if not e2b.is_old:
        assert await listed(e2b, limit=1, order="asc") == pages[::-1]
        assert await listed(e2b, started_after=info.started_at) == [[box.sandbox_id]]
        assert await listed(e2b, template="another") == [[]]

    await e2b.Sandbox.connect(box.sandbox_id, timeout=10)
    assert (await box.get_info()).end_at == info.end_at
    await e2b.Sandbox.connect(box.sandbox_id, timeout=2000)
    assert (await box.get_info()).end_at > info.end_at + datetime.timedelta(seconds=1000)
    await box.set_timeout(400)
    assert (await box.get_info()).end_at < info.end_at

    assert await box.kill() is not False
    assert await e2b.Sandbox.kill(box.sandbox_id) is False
    assert await listed(e2b, metadata=metadata) == [[]]
    with pytest.raises(e2b.SandboxNotFoundException):
        await box.get_info()


@scenario
async def test_metrics(e2b, sandbox_id):
    last = (await e2b.Sandbox.get_metrics(sandbox_id))[-1]
    assert last.cpu_count == 1 and 0 <= last.cpu_used_pct <= 100
    assert 8 << 20 < last.mem_used < last.mem_total <= 512 << 20
    assert 0 < last.disk_used < 3 << 30 < last.disk_total <= 4 << 30
    assert last in await e2b.Sandbox.get_metrics(sandbox_id, last.timestamp, last.timestamp)
    long_ago = last.timestamp - datetime.timedelta(days=1)
    assert await e2b.Sandbox.get_metrics(sandbox_id, end=long_ago) == []


@pytest.mark.clients("old-async", "new-sync")
@scenario
async def test_volumes(e2b):
    name = f"v-{uuid.uuid4()}"
    volume = await e2b.Volume.create(name)
    with pytest.raises(Exception, match=r"409.*already"):
        await e2b.Volume.create(name)
    assert (await e2b.Volume.get_info(volume.volume_id)).token == volume.token
    assert (volume.volume_id, name) in [(v.volume_id, v.name) for v in await e2b.Volume.list()]
    assert await e2b.Volume.destroy(volume.volume_id) is True
    assert await e2b.Volume.destroy(volume.volume_id) is False
    with pytest.raises(e2b.NotFoundException):
        await e2b.Volume.get_info(volume.volume_id)
    namesake = await e2b.Volume.create(name)
    assert namesake.token != volume.token
    await e2b.Volume.destroy(namesake.volume_id)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"gpu": 1}, "gpu"),
        ({"iam": {"tokens": {"aws": {}}}}, "iam"),
        ({"timeout": -1}, "timeout"),
        ({"envVars": {"A": 1}}, "envVars.A"),
        ({"autoResume": {"policy": "any"}}, "autoResume.policy"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(http, body, named):
    refusal = http.post("/v2/sandboxes", json=body)
    assert refusal.status_code == refusal.json()["code"] == 400
    assert named in refusal.json()["message"]


def test_a_route_that_is_not_served_says_so(http, sandbox_id):
    refusal = http.get("/secrets")
    assert refusal.status_code == 400 and "/secrets" in refusal.json()["message"]
    resized = http.post(f"/v2/sandboxes/{sandbox_id}/connect", json={"memoryMB": 1024})
    assert resized.status_code == 400 and "memoryMB" in resized.json()["message"]


def test_tokens_go_only_to_keys_that_may_work_in_the_sandbox(http, sandbox_id):
    def key(**fields):
        token = http.post("/v1/keys", json={"name": "e2b", **fields}).json()["token"]
        return {"authorization": "", "x-api-key": token.replace("caisson", "e2b")}

    http.post("/v1/scopes/create", json={"scope": "strangers"}).raise_for_status()
    reader, stranger = key(role="ROLE_READ"), key(scope="strangers")
    connect = f"/sandboxes/{sandbox_id}/connect"
    token = http.post(connect, headers=key()).json()["envdAccessToken"]
    assert http.post(connect, headers=reader).status_code == 403
    assert http.post(connect, headers=stranger).status_code == 404
    for path in (f"/sandboxes/{sandbox_id}", "/v2/sandboxes", f"/v1/sandboxes/{sandbox_id}"):
        seen = http.get(path, headers=reader).text
        assert sandbox_id in seen and token not in seen
    as_key = {"authorization": "", "x-api-key": token, "x-access-token": token}
    assert http.delete(f"/sandboxes/{sandbox_id}", headers=as_key).status_code == 401
