"""`pypi@DATE` and `npm@DATE`, with real pip, uv and npm."""

import json
import random
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import grpc
import pytest

from caisson_proto.api.v1 import audit_pb2
from tests.support.guest_programs import run_in
from tests.support.policies import policy
from tests.support.recordings import RecordingGuest, running_backend
from tests.support.size import only_full
from tests.support.testbed.dated import (
    ABBREVIATED,
    CUTOFF,
    FILES,
    NEW,
    NPM,
    OLD,
    PYPI,
    RELEASES,
    SIMPLE_JSON,
    YARN,
    registries,
    tarball_path,
    wheel_path,
)
from tests.support.testbed.ledger import eventually

DATED = (f"pypi@{CUTOFF}", f"npm@{CUTOFF}")
PYTHON = "PYTHONPATH=out python3 -c 'import dated_lib'"
NPM_INSTALL = "npm install --no-audit --cache=cache"


@pytest.fixture(autouse=True)
def origin(rig):
    with registries().serving(rig.internet) as serving:
        yield serving


def status(box, url, *options):
    return int(box.curl(url, "-o", "/dev/null", "-w", "%{http_code}", *options))


@pytest.mark.parametrize("install", ["pip install", f"uv pip install --python {sys.executable}"])
def test_python_installers_get_the_last_release_of_that_day(guest, tmp_path, install):
    install += " --no-cache --target out" if "uv" in install else " --no-cache-dir --target out"
    box = guest(*DATED)
    run_in(box, tmp_path, f"{install} dated-lib=={NEW}", check=False)
    url = f"https://{FILES}{wheel_path('dated-lib', NEW)}"
    assert "403" in run_in(box, tmp_path, f"{install} {url}", check=False)
    assert f"release {OLD}" in run_in(box, tmp_path, f"{install} Dated_Lib; {PYTHON}")
    control = run_in(guest("pypi"), tmp_path, f"rm -r out; {install} Dated_Lib; {PYTHON}")
    assert f"release {NEW}" in control


def test_npm_gets_the_old_version_and_no_lock_file_gets_the_new(guest, tmp_path):
    script = """node -e 'require("dated"); require("@acme/dated")'"""
    install = f"echo {{}} > package.json; {NPM_INSTALL} dated @acme/dated >&2; {script}"
    assert run_in(guest("npm"), tmp_path, install).endswith(f"{NEW}\n{NEW}\n")
    box = guest(*DATED)
    said = run_in(box, tmp_path, "rm -r cache; npm ci --no-audit --cache=cache", check=False)
    assert "403" in said
    said = run_in(box, tmp_path, f"rm -rf cache node_modules package-lock.json; {install}")
    assert said.endswith(f"{OLD}\n{OLD}\n")
    said = run_in(
        guest(*DATED), tmp_path, f"rm -r cache; npm ci --no-audit --cache=cache; {script}"
    )
    assert said.endswith(f"{OLD}\n{OLD}\n")


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_every_form_of_an_index_is_filtered(guest, version):
    box = guest(*DATED)

    def get(url, accept="*/*"):
        body = box.curl(url, version, "-H", f"Accept: {accept}", "-H", 'If-None-Match: "whole"')
        assert NEW.encode() not in body and OLD.encode() in body
        return body if body.startswith(b"<") else json.loads(body)

    assert b'data-requires-python="&gt;=3.8"' in get(f"https://{PYPI}/simple/dated-lib/")
    assert get(f"https://{PYPI}/simple/DATED.LIB", SIMPLE_JSON)["versions"] == ["1.9.0", OLD]
    project = get(f"https://{PYPI}/pypi/dated-lib/json")
    assert project["info"]["version"] == OLD and [*project["releases"]] == ["1.9.0", OLD]
    assert project["urls"] == get(f"https://{PYPI}/pypi/dated-lib/{OLD}/json")["urls"] != []
    tags = {"latest": OLD, "legacy": "1.9.0"}
    full, short = (get(f"https://{YARN}/@acme%2Fdated", kind) for kind in ("*/*", ABBREVIATED))
    assert full["dist-tags"] == short["dist-tags"] == tags
    assert "description" in full["versions"][OLD] and "description" not in short["versions"][OLD]
    assert get(f"https://{NPM}/-/package/dated/dist-tags") == tags
    assert get(f"https://{NPM}/dated/latest") == get(f"https://{NPM}/dated/{OLD}")
    for path in (f"{NPM}/dated/{NEW}", f"{NPM}/dated/next", f"{PYPI}/pypi/dated-lib/{NEW}/json"):
        assert status(box, f"https://{path}", version) == 404
    assert status(box, f"https://{NPM}/dated", version, "-I") == 200
    assert box.curl(f"https://{NPM}/absent", version) == b'{"error":"Not found"}'


def test_a_file_asked_for_directly_is_judged_by_its_index(guest, rig):
    box = guest(*DATED)
    old, new = (f"https://{FILES}{wheel_path('dated-lib', each)}" for each in (OLD, NEW))
    assert box.curl(old, "-r", "0-1") == b"PK"
    assert box.curl(f"{old}.metadata").startswith(b"Metadata-Version")
    assert b"released at 2020-03-02T00:00:00Z, and the rule 'pypi@2020-03-01'" in box.curl(new)
    assert status(box, f"{new}.metadata") == status(box, new, "-I") == 403
    assert status(box, old.replace(OLD, "0.1")) == 403
    for version, start in ((OLD, b"\x1f\x8b"), (NEW, b"Caisson gateway")):
        assert box.curl(f"http://{NPM}{tarball_path('dated', version)}", port=80).startswith(start)
    assert box.recorded(outcome=audit_pb2.AUDIT_OUTCOME_DENIED)[0].rule == DATED[0]
    # Once for the first file, and once more for the one that the index does not list.
    assert eventually(lambda: len(box.records(host=PYPI, path="/simple/dated-lib/")) == 2)


def test_an_age_counts_back_from_now_and_a_package_can_be_all_new(guest, origin):
    def ago(days):
        return (datetime.now(UTC) - timedelta(days)).isoformat()

    origin.add_package("recent", {"1.0.0": ago(8), "1.1.0": ago(6)})
    assert [*json.loads(guest("npm@7d").curl(f"https://{NPM}/recent"))["versions"]] == ["1.0.0"]
    assert b"has no older version" in guest("npm@2w").curl(f"https://{NPM}/recent")


def test_the_earliest_cutoff_of_a_policy_and_its_ceilings_holds(guest, rig):
    box = guest("*")

    def latest():
        answer = box.curl(f"https://{NPM}/dated/latest", check=False)
        return answer and json.loads(answer)["version"]

    rig.vault.SetScope(scope=box.scope, ceiling=policy("*", DATED[1]))
    assert eventually(lambda: latest() == OLD)
    box.set_policy("npm@2020-02-01", "npm", f"tcp://{NPM}:443")
    assert latest() == "1.9.0"


@pytest.mark.parametrize("field", ["record", "replay"])
def test_a_ceiling_names_no_recording(rig, field):
    with pytest.raises(grpc.RpcError, match="A ceiling has only rules"):
        rig.vault.SetScope(scope="dated", ceiling={field: "deps"})


def test_a_private_package_is_looked_up_with_the_guests_secret(guest, rig):
    box = guest(*DATED, secret=NPM)
    assert status(box, f"https://{NPM}{tarball_path('@acme/dated', OLD)}", *box.bearer) == 200
    asked = [request.path for request in rig.internet.ledger.marked(box.value)]
    assert asked == ["/@acme/dated", tarball_path("@acme/dated", OLD)]


@pytest.mark.parametrize("index", ['{"versions": {"1.0.0": {}}, "time": {"1.0.0": "20', "<html>"])
def test_an_index_that_cannot_be_read_lets_nothing_through(guest, origin, index):
    origin.add_package("broken")
    origin.add_json(NPM, "/broken", index)
    box = guest(*DATED)
    for path in ("/broken", tarball_path("broken", OLD)):
        assert status(box, f"https://{NPM}{path}") == 502


def test_the_gateways_own_lookups_are_recorded_and_replayed(guest, rig, postgres, tmp_path):
    scope, wheel = secrets.token_hex(8), wheel_path("dated-lib", OLD)
    urls = [f"https://{FILES}{wheel}", f"https://{NPM}{tarball_path('dated', OLD)}"]
    with running_backend(rig, postgres.new_database(), tmp_path) as backend:

        def fetch(*rules, **recordings):
            with closing(RecordingGuest(rig, backend, scope, *rules, **recordings)) as box:
                return [box.curl(url) for url in urls]

        recorded = fetch(*DATED, record="deps")
        asked = len(rig.internet.ledger.requests)
        assert [body[:2] for body in recorded] == [b"PK", b"\x1f\x8b"]
        assert fetch(*DATED, replay="deps") == recorded
        earlier = fetch("pypi@2020-02-01", "npm@2020-02-01", replay="deps")
        assert all(b"This file was released at 2020-03-01" in body for body in earlier)
        assert len(rig.internet.ledger.requests) == asked


@only_full
def test_large_documents_are_never_held_whole(guest, origin, rig):
    chance = random.Random(0)
    needs = {f"dependency-{n}": "^1.0.0" for n in range(150)}
    versions = {
        f"1.0.{n}": {"dependencies": needs, "signature": chance.randbytes(100).hex()}
        for n in range(8000)
    }
    times = {version: RELEASES[NEW if n % 2 else OLD] for n, version in enumerate(versions)}
    origin.add_json(NPM, "/large", text := json.dumps({"versions": versions, "time": times}))
    assert len(text) > 30 << 20
    box = guest(*DATED)
    box.curl(f"https://{NPM}/dated")
    before = most = rig.netgw.resident_bytes()
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(box.curl, f"https://{NPM}/large") for _ in range(4)]
        while not eventually(lambda: all(answer.done() for answer in answers), 0.01):
            most = max(most, rig.netgw.resident_bytes())
    shown = json.loads(answers[0].result())["versions"]
    assert shown == {version: versions[version] for version in [*versions][::2]}
    assert len({answer.result() for answer in answers}) == 1
    assert most - before < 2 * len(text)
