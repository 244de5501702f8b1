"""Routes of E2B's specification that no pinned client calls."""

import uuid
from datetime import UTC, datetime

import pytest


def test_the_older_routes_list_refresh_and_resume(http, sandbox_id):
    run = str(uuid.uuid4())
    created = http.post("/sandboxes", json={"timeout": 900, "metadata": {"run": run}})
    box = created.raise_for_status().json()["sandboxID"]
    path = f"/sandboxes/{box}"

    def running():
        found = http.get("/sandboxes", params={"metadata": f"run={run}"}).json()
        return [each["sandboxID"] for each in found]

    def measured():
        ids = {"sandbox_ids": f"{box},{sandbox_id},nothing"}
        return http.get("/sandboxes/metrics", params=ids).json()["sandboxes"]

    def left():
        end = datetime.fromisoformat(http.get(path).json()["endAt"])
        return (end - datetime.now(UTC)).total_seconds()

    assert running() == [box]
    assert measured().keys() == {box, sandbox_id} and measured()[box]["memUsed"] > 0
    assert http.post(f"{path}/refreshes").status_code == 204 and 600 < left() <= 900
    http.post(f"{path}/refreshes", json={"duration": 3000}).raise_for_status()
    assert 2700 < left() <= 3000

    assert http.post(f"{path}/resume").status_code == 409
    http.post(f"{path}/pause").raise_for_status()
    assert running() == [] and measured().keys() == {sandbox_id}
    resumed = http.post(f"{path}/resume", json={"timeout": 500, "autoPause": True})
    assert resumed.status_code == 201 and running() == [box] and 200 < left() <= 500
    assert http.get(path).json()["lifecycle"]["onTimeout"] == "pause"

    log = http.get(f"/v2{path}/logs").json()["logs"]
    assert log[0]["message"].startswith("Sandbox resumed")
    assert log[::-1] == http.get(f"{path}/logs").json()["logEntries"]
    http.delete(path).raise_for_status()


def test_envd_tells_its_variables_and_its_use(inside):
    assert inside("GET", "/envs").json()["HOME"] == "/home/user"
    use = inside("GET", "/metrics").json()
    assert use["cpu_count"] == 1 and 8 < use["mem_used_mib"] < use["mem_total_mib"] <= 512


@pytest.fixture
def parts(inside):
    folder = f"/tmp/{uuid.uuid4()}"
    made = {f"{folder}/1": b"a" * 600_000, f"{folder}/2": b"", f"{folder}/3": b"end"}
    inside("POST", "/files", files=[("file", each) for each in made.items()]).raise_for_status()
    return made


def test_parts_are_joined_and_removed(inside, parts):
    name = f"{uuid.uuid4()}/whole"
    joined = inside("POST", "/files/compose", json={"source_paths": [*parts], "destination": name})
    assert joined.json() == {"name": "whole", "path": f"/home/user/{name}", "type": "file"}
    assert inside("GET", "/files", params={"path": name}).content == b"".join(parts.values())
    assert {inside("GET", "/files", params={"path": path}).status_code for path in parts} == {404}


def test_a_refused_join_leaves_the_parts(inside, parts):
    first, *_, last = parts
    for extra, destination, status in (
        ("/nothing", "/tmp/whole", 404),
        ("/tmp", "/tmp/whole", 400),
        (last, f"/tmp/..{last}", 400),
        (last, "/tmp", 400),
    ):
        body = {"source_paths": [first, extra], "destination": destination}
        assert inside("POST", "/files/compose", json=body).status_code == status
    for path, content in parts.items():
        assert inside("GET", "/files", params={"path": path}).content == content
