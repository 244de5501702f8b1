"""Batches of records on a stream are held to all that calls are."""

import asyncio
import random
import socket
from contextlib import asynccontextmanager
from datetime import timedelta
from types import SimpleNamespace

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.tasks import Tasks
from caisson_lib.cluster.certificates import ClusterAuthority, new_key, public_key_of
from caisson_lib.cluster.credentials import CredentialFolder, Credentials
from caisson_lib.cluster.identity import Identity, Kind
from caisson_lib.rpc.channels import ChannelTls
from caisson_lib.rpc.dial import dial
from caisson_lib.rpc.mtls_server import MtlsListener
from caisson_lib.rpc.serve import serve
from caisson_netgw.broker import audit_sender
from caisson_netgw.broker.audit_sender import AuditSender
from caisson_netgw.vault_client import VaultClient
from caisson_proto.vault.v1 import gateway_pb2 as gateway
from caisson_proto.vault.v1.gateway_pb2_grpc import GatewayServiceStub
from tests.support.vault import refused


@pytest.fixture(autouse=True)
def _always_busy(monkeypatch):
    """Only a sender's first batch is a call, however slow the machine is."""
    monkeypatch.setattr(audit_sender, "_CLOSELY_SECONDS", 600)


@asynccontextmanager
async def sender_to(address, tls=None):
    async with dial(address, "vault", tls) as channel, Tasks() as tasks:
        sender = AuditSender(VaultClient(GatewayServiceStub(channel), "w1", tasks))
        await sender.deliver(batch())
        yield sender


def batch(*uses, worker_id="w1"):
    return gateway.RecordEgressRequest(worker_id=worker_id, uses=uses)


async def test_each_batch_gets_its_own_verdicts_as_streams_come_and_go(vault, monkeypatch):
    monkeypatch.setattr(audit_sender, "_STREAM_SECONDS", 0.01)
    await vault.secret(budget=60)
    await vault.grant()
    use, chance, sent = await vault.use_of(), random.Random(0), 0
    stale = use | {"revisions": [use["revisions"][0] + 1]}
    async with sender_to(vault.home.socket("vault")) as sender:
        while sent < 80:
            uses, expected = chance.choices([use, stale], k=chance.randint(1, 4)), {}
            for index, each in enumerate(uses):
                if each is stale:
                    expected[index] = gateway.REFUSAL_KIND_STALE
                elif (sent := sent + 1) > 60:
                    expected[index] = gateway.REFUSAL_KIND_LIMITED
            answer = await sender.deliver(batch(*uses))
            assert {each.index: each.kind for each in answer.refusals} == expected
            await asyncio.sleep(chance.choice([0, 0, 0.005]))
        with refused(Reason.INVALID_ARGUMENT, "revision"):
            await sender.deliver(batch(use | {"revisions": []}))
        assert (await sender.deliver(batch(stale))).refusals
    assert sum(bool(record.host) for record in await vault.records(sandbox_id="box")) == sent


async def test_a_batch_fails_if_the_vault_dies_before_its_commit(replicas):
    async with Tasks() as tasks, replicas.spawn() as vault:
        await vault.secret()
        await vault.grant()
        use = await vault.use_of()
        async with sender_to(vault.home.socket("vault")) as sender:
            assert not (await sender.deliver(batch(use))).refusals
            (replicas.folder / "vault.before_record").touch()
            delivery = tasks.spawn(sender.deliver(batch(use)))
            while not (replicas.folder / "vault.before_record.reached").exists():
                await asyncio.sleep(0.02)
            vault.process.kill()
            with refused(Reason.UNAVAILABLE):
                await delivery


@pytest.mark.parametrize("offence", ["another worker", "dismissed"])
async def test_a_worker_is_checked_at_every_message(tmp_path, monkeypatch, offence):
    monkeypatch.setattr(audit_sender, "_STREAM_SECONDS", 600)
    authority, dismissed, streamed = ClusterAuthority.new(), False, []

    def credentials(identity):
        key = new_key()
        certificate = authority.certify(identity, public_key_of(key), timedelta(hours=1))
        return Credentials(authority.certificate, certificate, key)

    async def check_peer(identity):
        if dismissed:
            raise CaissonError(Reason.PERMISSION_DENIED, "It was dismissed.")

    async def call(request):
        return gateway.RecordEgressResponse()

    async def stream(requests):
        async for request in requests:
            streamed.append(request.worker_id)
            yield gateway.RecordEgressResponse()

    service = gateway.DESCRIPTOR.services_by_name["GatewayService"]
    methods = dict.fromkeys(service.methods_by_name, call) | {"StreamEgress": stream}
    credentials(Identity(Kind.VAULT)).write(tmp_path)
    worker = credentials(Identity(Kind.WORKER, "w1"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    mtls = MtlsListener(address, CredentialFolder(tmp_path), check_peer)
    async with (
        serve(f"unix:{tmp_path}/s", {service: SimpleNamespace(**methods)}, mtls=mtls),
        sender_to(address, ChannelTls(lambda: worker, Identity(Kind.VAULT).host_name)) as sender,
    ):
        await sender.deliver(batch())
        await sender.deliver(batch())
        dismissed = offence == "dismissed"
        with refused(Reason.PERMISSION_DENIED, offence):
            await sender.deliver(batch(worker_id="w1" if dismissed else "w2"))
    assert streamed == ["w1", "w1"]
