"""The REST and gRPC APIs, with no SDK in between."""

import hashlib
import json
import random
import re
from pathlib import Path

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from caisson_api.model.rpcs import RPCS
from caisson_host.installation import health
from caisson_host.installation.processes import SERVICES
from caisson_lib.base.errors import TRAILER, Reason
from caisson_proto.api.v1 import file_pb2, process_pb2
from caisson_proto.api.v1.error_pb2 import Error
from caisson_proto.api.v1.file_pb2_grpc import FileServiceStub
from caisson_proto.api.v1.process_pb2_grpc import ProcessServiceStub
from caisson_proto.api.v1.route_pb2 import ROLE_READ, ROLE_USE
from tests.support.installation import wait_for
from tests.support.size import size

MIB = 1 << 20


@pytest.fixture(scope="module")
def box(installation):
    created = installation.http.post("/v1/sandboxes", json={"shape": {"disk_mib": 4096}})
    assert created.is_success, created.text
    path = f"/v1/sandboxes/{created.json()['sandbox']['id']}"
    yield path
    installation.http.delete(path).raise_for_status()


@pytest.fixture(scope="module")
def channel(installation):
    with grpc.insecure_channel(installation.grpc_address) as opened:
        yield opened


def issue_key(installation, role):
    return installation.http.post("/v1/keys", json={"role": role}).raise_for_status().json()


def over_rest(installation, rpc, key):
    path = re.sub(r"\{\w+\}", "1", rpc.route.path)
    # The unknown parameter stops a call that gets past the gate before it can change anything.
    reply = installation.http.request(
        rpc.route.method, f"{path}?unknown", headers={"authorization": f"Bearer {key}".strip()}
    )
    return reply.status_code, reply.json()["reason"].removeprefix("ERROR_REASON_")


def over_grpc(channel, rpc, key):
    metadata = [("x-api-key", key)] if key else []
    with pytest.raises(grpc.RpcError) as refusal:
        list(channel.stream_stream(f"/{rpc.name}")(iter([b""]), metadata=metadata, timeout=120))
    return Error.FromString(dict(refusal.value.trailing_metadata())[TRAILER]).reason


def test_every_route_and_rpc_refuses_a_missing_or_revoked_key(installation, channel):
    revoked = issue_key(installation, "ROLE_ADMIN")
    for rpc in RPCS.values():
        assert over_rest(installation, rpc, revoked["token"]) == (400, "INVALID_ARGUMENT")
    installation.http.delete(f"/v1/keys/{revoked['key']['id']}").raise_for_status()
    for rpc in RPCS.values():
        for key in ("", revoked["token"]):
            assert over_rest(installation, rpc, key) == (401, "UNAUTHENTICATED"), rpc.name
            assert over_grpc(channel, rpc, key) == Reason.UNAUTHENTICATED, rpc.name


@pytest.mark.parametrize("role", [ROLE_READ, ROLE_USE])
def test_every_route_and_rpc_refuses_too_low_a_role(installation, channel, role):
    key = issue_key(installation, role)["token"]
    for rpc in RPCS.values():
        if rpc.route.role > role:
            assert over_rest(installation, rpc, key) == (403, "PERMISSION_DENIED"), rpc.name
            assert over_grpc(channel, rpc, key) == Reason.PERMISSION_DENIED, rpc.name
        else:
            assert over_rest(installation, rpc, key) == (400, "INVALID_ARGUMENT"), rpc.name


def test_health_and_descriptions_need_no_key(installation, channel):
    with httpx.Client(base_url=installation.url, trust_env=False, timeout=120) as anonymous:
        assert anonymous.get("/healthz").json() == {"status": "serving"}
        assert "post" in anonymous.get("/openapi.json").json()["paths"]["/v1/sandboxes"]
    status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
    assert status == health_pb2.HealthCheckResponse.SERVING
    reflected = ProtoReflectionDescriptorDatabase(channel)
    assert {name for name in reflected.get_services() if not name.startswith("grpc.")} == {
        rpc.method.containing_service.full_name for rpc in RPCS.values()
    }
    assert reflected.FindFileContainingSymbol("caisson.api.v1.SandboxService").service


@pytest.mark.parametrize("service", SERVICES)
def test_each_service_has_health_reflection_and_structured_logs(installation, service):
    assert health.is_serving(installation.home, service)
    with health.connect(installation.home, service) as private:
        assert "grpc.health.v1.Health" in ProtoReflectionDescriptorDatabase(private).get_services()
    entries = [json.loads(line) for line in installation.log(service).splitlines()]
    assert {entry["service"] for entry in entries} == {service}


def test_a_command_over_rest(installation, box):
    command = {"argv": ["sh", "-c", "printf hi; exit 3"]}
    reply = installation.http.post(f"{box}/processes", json={"command": command})
    *messages, end, _ = reply.text.split("\n\n")
    events = [json.loads(text[5:])["event"] for text in messages if text.startswith("data:")]
    assert events[0]["started"] > 0
    assert events[1]["stdout"] == "aGk="
    assert events[2]["exited"]["code"] == 3
    assert end == "event: end\ndata: {}"


def test_a_file_and_a_command_over_grpc(installation, channel, box):
    sandbox_id = box.rpartition("/")[2]
    metadata = [("authorization", f"Bearer {installation.api_key}")]
    parts = [
        file_pb2.WriteFileRequest(sandbox_id=sandbox_id, path="greeting", data=b"hello, "),
        file_pb2.WriteFileRequest(data=b"world", last=True),
    ]
    assert FileServiceStub(channel).WriteFile(iter(parts), metadata=metadata).info.size == 12
    request = process_pb2.StartProcessRequest(
        sandbox_id=sandbox_id, command={"argv": ["cat", "greeting"]}
    )
    replies = ProcessServiceStub(channel).StartProcess(request, metadata=metadata)
    assert b"".join(reply.event.stdout for reply in replies) == b"hello, world"


def test_an_interrupted_upload_leaves_the_old_file(installation, box):
    http, url = installation.http, f"{box}/files/content?path=kept/file"
    http.put(url, content=b"old").raise_for_status()

    def interrupted():
        # More than every buffer on the way holds, so the guest has begun to write.
        yield from [bytes(MIB)] * 24
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        http.put(url, content=interrupted())
    wait_for(lambda: re.search(r'"WriteFile".*"abandoned"', installation.log("api")), "the api")
    wait_for(lambda: http.get(f"{box}/files?path=kept").text.count('"path"') == 1, "the draft")
    assert http.get(url).content == b"old"


def kibibytes(pid, figure):
    return int(re.search(rf"{figure}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.slow
def test_a_large_file_goes_in_and_out_intact_in_constant_memory(installation, box):
    mebibytes = size(usual=192, full=1024)
    pids = {name: installation.pid(name) for name in SERVICES}
    for pid in pids.values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    before = {name: kibibytes(pid, "VmRSS") for name, pid in pids.items()}
    sent, received, url = hashlib.sha256(), hashlib.sha256(), f"{box}/files/content?path=large"

    def content():
        block = random.Random(0).randbytes(MIB)
        for number in range(mebibytes):
            part = block[number:] + block[:number]
            sent.update(part)
            yield part

    written = installation.http.put(url, content=content()).raise_for_status()
    with installation.http.stream("GET", url) as reply:
        for part in reply.iter_bytes():
            received.update(part)
    assert int(written.json()["info"]["size"]) == mebibytes * MIB
    assert received.digest() == sent.digest()
    growth = {name: (kibibytes(pid, "VmHWM") - before[name]) * 1024 for name, pid in pids.items()}
    print("growth in bytes:", growth)
    assert max(growth.values()) < 50e6
