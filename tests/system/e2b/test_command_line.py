"""E2B's own command line, from npm."""

import json
from functools import partial

import pytest

from tests.support.e2b_clients.running import run_command_line
from tests.support.registry import images
from tests.support.size import only_full


@pytest.fixture
def e2b(installation, tmp_path):
    return partial(run_command_line, installation, tmp_path)


def json_lines(ended):
    return [json.loads(line) for line in ended.stdout.splitlines() if line]


def test_a_sandbox_from_create_to_kill(e2b):
    def listed(state):
        found = json.loads(e2b("sandbox", "list", "--state", state, "--format", "json").stdout)
        return [each["sandboxId"] for each in found]

    box = e2b("sandbox", "create", "--detach", "--timeout", "900").stdout.strip()
    assert box in listed("running")
    info = json.loads(e2b("sandbox", "info", box, "--format", "json").stdout)
    assert (info["templateId"], info["state"]) == ("base", "running")
    ran = e2b("sandbox", "exec", box, "tee /dev/shm/note; exit 3", input="kept", check=False)
    assert (ran.stdout, ran.returncode) == ("kept", 3)
    assert json_lines(e2b("sandbox", "metrics", box, "--format", "json"))[-1]["memUsed"] > 0

    e2b("sandbox", "pause", box)
    assert box in listed("paused")
    e2b("sandbox", "resume", box)
    assert e2b("sandbox", "exec", box, "cat /dev/shm/note").stdout == "kept"
    assert "has been killed" in e2b("sandbox", "kill", box).stdout
    told = [line["message"] for line in json_lines(e2b("sandbox", "logs", box, "--format", "json"))]
    kinds = [message.split()[1].rstrip(":") for message in told]
    moves = [kind for kind in kinds if kind != "updated"]
    assert moves == ["created", "suspended", "resumed", "deleted"]


@only_full
def test_a_template_from_create_to_delete(e2b, registry, glibc, http, tmp_path):
    image = registry.push("public/small:1", images.Image([glibc]))
    (tmp_path / "e2b.Dockerfile").write_text(f"FROM {image}\nRUN echo made by $(id -un)\n")
    http.post("/v1/scopes/create", json={"scope": "audience"}).raise_for_status()
    key = http.post("/v1/keys", json={"scope": "audience"}).json()["token"]
    below = {"E2B_API_KEY": key.replace("caisson", "e2b"), "E2B_PROJECT_ID": "any"}

    def listed(env=None):
        found = json.loads(e2b("template", "list", "--format", "json", env=env).stdout)
        return [each for each in found if each["aliases"] == ["tools"]]

    shape = ("--cpu-count", "1", "--memory-mb", "512", "--min-free-disk-mb", "100")
    assert "made by root" in e2b("template", "create", "tools", *shape).stdout
    (made,) = listed()
    assert (made["public"], made["memoryMB"], made["diskSizeMB"]) == (False, 512, 4096)
    assert not listed(below)

    assert "Published as: tools" in e2b("template", "publish", "tools", "--yes").stdout
    assert [each["public"] for each in listed(below)] == [True]
    refused = e2b("template", "unpublish", "tools", "--yes", env=below, check=False)
    assert refused.returncode and "403" in refused.stderr
    e2b("template", "unpublish", made["templateID"], "--yes")
    assert not listed(below)

    (build,) = http.get("/templates/tools").json()["builds"]
    assert (build["buildID"], build["status"]) == (made["buildID"], "ready")
    path = f"/templates/tools/builds/{build['buildID']}/logs"
    log = http.get(path).json()["logs"]
    assert "made by root" in [entry["message"] for entry in log]
    assert http.get(path, params={"direction": "backward", "limit": 1}).json()["logs"] == log[-1:]

    e2b("template", "delete", "tools", "--yes")
    assert not listed()
