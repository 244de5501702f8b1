"""What a token and a worker's certificate can do, and what they cannot."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from caisson import Sandbox
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.cluster.certificates import ClusterAuthority, new_key, public_key_of
from caisson_lib.cluster.credentials import Credentials
from caisson_lib.cluster.identity import Identity, Kind
from caisson_lib.cluster.join_token import decode_token
from caisson_lib.rpc.caller import CALLER
from caisson_lib.rpc.channels import ChannelTls
from caisson_lib.rpc.dial import dial
from caisson_lib.rpc.transport import worker_folder
from caisson_proto.api.v1 import process_pb2, sandbox_pb2
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN
from caisson_proto.scheduler.v1 import fleet_pb2
from caisson_proto.vault.v1 import (
    authentication_pb2,
    data_key_pb2,
    gateway_pb2,
    grant_pb2,
    membership_pb2,
)
from caisson_proto.vmm.v1 import machine_pb2
from tests.support.cluster.whole import CONTROL, WORKERS
from tests.support.installation import wait_for
from tests.system.cluster.probes import create_on

PLACES = {
    "vault": (f"{CONTROL['west']}:8473", Identity(Kind.VAULT)),
    "scheduler": (f"{CONTROL['west']}:8472", Identity(Kind.SCHEDULER)),
    "two": (f"{WORKERS['two']}:8474", Identity(Kind.WORKER, "two")),
}


def ask(credentials, place, request, timeout=60):
    """Makes the call that takes this request, claiming to act for the root's admin."""
    (method,) = (
        method
        for service in request.DESCRIPTOR.file.services_by_name.values()
        for method in service.methods
        if method.input_type is request.DESCRIPTOR
    )
    address, identity = PLACES[place]

    async def call():
        CALLER.set(Caller(role=ROLE_ADMIN))
        tls = credentials and ChannelTls(lambda: credentials, identity.host_name)
        async with dial(address, place, tls) as channel:
            return await channel.unary_unary(
                f"/{method.containing_service.full_name}/{method.name}",
                request_serializer=type(request).SerializeToString,
                response_deserializer=method.output_type._concrete_class.FromString,
            )(request, timeout=timeout)

    return asyncio.run(call())


def refusal(*arguments, **options):
    with pytest.raises(CaissonError) as caught:
        ask(*arguments, **options)
    return caught.value


def certificate_of(cluster, name):
    if name in cluster.workers:
        return Credentials.read(worker_folder(cluster.workers[name].settings))
    return Credentials.read(cluster.keys / name)


def join(token, name, key):
    held = decode_token(token)
    request = membership_pb2.JoinRequest(worker_id=name, public_key=public_key_of(key))
    return Credentials(held.authority, ask(held, "vault", request).certificate, key)


def test_a_worker_reads_the_secrets_and_keys_of_its_own_sandboxes_alone(cluster):
    value = b"a value for the first worker"
    cluster.client.secrets.set("PLACED", value.decode(), hosts=["api.test"])
    box = create_on(cluster, "one", allow=["api.test"], secrets=["PLACED"])
    one, two = certificate_of(cluster, "one"), certificate_of(cluster, "two")

    def rights(claimed):
        return gateway_pb2.GetRightsRequest(worker_id=claimed, sandbox_id=box.id)

    assert value in ask(one, "vault", rights("one")).SerializeToString()
    assert value not in ask(two, "vault", rights("two")).SerializeToString()
    assert refusal(two, "vault", rights("one")).reason == Reason.PERMISSION_DENIED
    taking = grant_pb2.IssueGrantRequest(sandbox_id=box.id, worker_id="two", secrets=["PLACED"])
    assert refusal(two, "vault", taking).reason == Reason.PERMISSION_DENIED
    snapshot = box.snapshot()
    stored = cluster.database.value(
        f"SELECT image_id FROM scheduler.snapshots WHERE id = '{snapshot.id}'"
    )

    def key(claimed):
        return fleet_pb2.GetStoreKeyRequest(worker_id=claimed, object_id=stored)

    direct = data_key_pb2.GetDataKeyRequest(key_id=ask(one, "scheduler", key("one")).key_id)
    assert ask(certificate_of(cluster, "scheduler"), "vault", direct).secret
    for place, request in (("scheduler", key("two")), ("scheduler", key("one")), ("vault", direct)):
        assert refusal(two, place, request).reason == Reason.PERMISSION_DENIED
    box.suspend()
    assert value not in ask(one, "vault", rights("one")).SerializeToString()
    assert refusal(one, "scheduler", key("one")).reason == Reason.PERMISSION_DENIED


def test_a_certificate_opens_only_the_calls_of_its_kind(cluster):
    token = decode_token(cluster.client.workers.create_token().token)
    everyone = {
        name: certificate_of(cluster, name) for name in ("one", "api", "scheduler", "vault")
    }
    for allowed, place, request in [
        ("api", "scheduler", sandbox_pb2.ListSandboxesRequest()),
        ("api", "scheduler", fleet_pb2.ListSandboxIdsRequest(limit=1)),
        ("api", "vault", authentication_pb2.GetTokenKeyRequest()),
        ("scheduler", "vault", grant_pb2.RevokeGrantRequest(sandbox_id="none")),
        ("scheduler", "two", machine_pb2.ListMachinesRequest()),
        ("one", "vault", gateway_pb2.GetAuthorityRequest()),
        (None, "vault", authentication_pb2.IssueRootKeyRequest()),
        (None, "scheduler", fleet_pb2.QuiesceRequest()),
        (None, "scheduler", fleet_pb2.HeartbeatRequest(worker_id="two", incarnation=1, port=1)),
    ]:
        for name, credentials in (everyone | {"token": token}).items():
            if name == allowed:
                ask(credentials, place, request)
            else:
                assert refusal(credentials, place, request).reason == Reason.PERMISSION_DENIED
    inside = process_pb2.ListProcessesRequest(sandbox_id="none")
    assert refusal(everyone["one"], "two", inside).reason == Reason.PERMISSION_DENIED
    assert refusal(everyone["api"], "two", inside).reason == Reason.NOT_RESIDENT


def test_no_port_answers_without_a_certificate_of_the_cluster(cluster):
    real, key = certificate_of(cluster, "api"), new_key()
    forged = ClusterAuthority.new().certify(Identity(Kind.API), public_key_of(key), timedelta(1))
    request = authentication_pb2.GetTokenKeyRequest()
    assert ask(real, "vault", request).key
    for credentials in (None, Credentials(real.authority, forged, key)):
        error = refusal(credentials, "vault", request, timeout=2)
        assert error.reason in (Reason.UNAVAILABLE, Reason.DEADLINE_EXCEEDED)


def test_a_token_admits_once_and_a_removed_worker_is_shut_out(cluster):
    workers, key = cluster.client.workers, new_key()
    token = workers.create_token().token
    with pytest.raises(CaissonError, match="Another host has joined as one"):
        join(token, "one", key)
    third = join(token, "three", key)
    assert join(token, "three", key).info.identity == third.info.identity
    with pytest.raises(CaissonError, match="used up"):
        join(token, "four", new_key())
    revoked = workers.create_token().token
    fresh = workers.create_token(revoke_earlier=True).token
    with pytest.raises(CaissonError, match="revoked"):
        join(revoked, "four", new_key())

    renewal = membership_pb2.RenewRequest(worker_id="three")
    beat = fleet_pb2.HeartbeatRequest(worker_id="three", incarnation=1, port=1)
    ask(third, "vault", renewal)
    ask(third, "scheduler", beat)
    cluster.cli("worker", "rm", "three")
    assert cluster.worker_record("three") is None
    successor = join(fresh, "three", new_key())
    ask(successor, "vault", renewal)
    later = fleet_pb2.HeartbeatRequest(worker_id="three", incarnation=2, port=1)
    assert ask(successor, "scheduler", later).lease_seconds
    for place, request in (("vault", renewal), ("scheduler", beat)):
        assert "was removed" in refusal(third, place, request).message
    workers.remove("three")


def test_a_budget_is_exact_across_workers_and_vaults(cluster):
    value = "a value that may be used ten times"
    cluster.client.secrets.set("TEN", value, hosts=["api.test"], budget=10)
    boxes = [create_on(cluster, "one", allow=["api.test"], secrets=["TEN"])]
    wait_for(lambda: cluster.worker_record("two").pools, "the other worker to prepare the template")
    boxes += [Sandbox.create(client=cluster.client, allow=["api.test"], secrets=["TEN"])]
    assert [box.info.worker_id for box in boxes] == ["one", "two"]
    burst = (
        'curl -s -Z --parallel-immediate -H "Authorization: Bearer $TEN" '
        "'https://api.test/ten/[1-15]'"
    )
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda box: box.run(burst, check=True), boxes))
    assert len(cluster.internet.ledger.marked(value)) == 10


def test_certificates_are_renewed_while_everything_runs(cluster):
    before = certificate_of(cluster, "api")
    cluster.cli("cluster", "init", cluster.keys)
    after = certificate_of(cluster, "api")
    assert (after.authority, after.key) == (before.authority, before.key)
    assert after.certificate != before.certificate

    def has_renewed(worker):
        started = worker.home.runtime.joinpath("vmm.sock").stat().st_mtime
        return certificate_of(cluster, worker.name).info.issued > started + 60

    wait_for(lambda: any(map(has_renewed, cluster.workers.values())), "a renewal")
    with Sandbox.create(client=cluster.client) as box:
        assert box.run("true").ok
