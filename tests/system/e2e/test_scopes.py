"""A mistyped scope is refused by every call, and makes nothing."""

import uuid

import grpc
import pytest

from caisson import Client, errors
from caisson_lib.rpc.caller import METADATA_KEY
from caisson_proto.api.v1 import quota_pb2, quota_pb2_grpc
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN
from tests.support.tenants.calls import BY_NAME, Calls

REQUIRED = {
    "CreateBuild": {"template": "app"},
    "CreateHeaderSet": {"headers": [{"host": "a.test", "name": "x-key", "value": "a-value"}]},
    "ExplainPolicy": {"url": "https://a.test/"},
}


@pytest.fixture
def tenant(installation):
    name = f"t{uuid.uuid4().hex[:8]}"
    installation.cli("scope", "create", name, f"{name}/research")
    return name


def test_every_call_that_takes_a_scope_refuses_a_typo(installation, tenant):
    taking = [n for n, rpc in BY_NAME.items() if "scope" in rpc.request.DESCRIPTOR.fields_by_name]
    assert {"CreateKey", "CreateSandbox", "SetSecret", "SetQuota", "SetScope"} < set(taking)
    with grpc.insecure_channel(installation.grpc_address) as channel:
        calls = Calls(installation, channel)
        for typo, meant in [(tenant[:-1], tenant), (f"{tenant}/reserch", f"{tenant}/research")]:
            for name in taking:
                scope = f"{typo}/below" if name == "CreateScope" else typo
                answer = calls.grpc(
                    installation.api_key, name, {"scope": scope, **REQUIRED.get(name, {})}
                )
                assert answer.error == "NOT_FOUND", (name, answer.text)
                assert f"Did you mean {meant}?" in answer.text
                assert f"caisson scope create {typo}`" in answer.text
    failed = installation.cli("scope", "set", tenant[:-1], "--max-cpus", "1", check=False)
    assert failed.returncode and "There is no scope" in failed.stderr


def test_a_tenant_makes_its_own_scopes_and_hears_of_no_others(tenant):
    root = Client.default()
    root.scopes.create(f"{tenant}2")
    root.scopes.create(f"{tenant}2/alice")
    with Client(api_key=root.keys.create(scope=tenant, role="use").token) as user:
        with pytest.raises(errors.NotFoundError) as refusal:
            user.scopes.get(f"{tenant}/alice")
        assert f"{tenant}2" not in str(refusal.value)
        made = user.scopes.create(f" {tenant}/Alice/")
        assert made == user.scopes.create(f"{tenant}/alice") == user.scopes.get(made.path)
        for outside in (f"{tenant}2/bob", "absent/bob", "absent"):
            with pytest.raises(errors.PermissionDeniedError):
                user.scopes.create(outside)

    root.scopes.delete(made.path)
    with pytest.raises(errors.NotFoundError):
        root.keys.create(scope=made.path)
    actions = [record.action for record in root.audit.records(scope=made.path)]
    assert actions == ["scope.create", "scope.delete"]


def test_a_scope_that_only_the_scheduler_knows_from_before_goes_on_working(installation, tenant):
    old = f"{tenant}-old/team"
    admin = Caller(key_id="key_root", role=ROLE_ADMIN).SerializeToString()
    with grpc.insecure_channel(installation.home.socket("scheduler")) as channel:
        quota_pb2_grpc.QuotaServiceStub(channel).SetQuota(
            quota_pb2.SetQuotaRequest(scope=old, quota={"cpus": 3}),
            metadata=[(METADATA_KEY, admin)],
        )
    quotas = Client.default().quotas
    assert quotas.usage(old).quota.cpus == 3
    assert quotas.set(f"{tenant}-old", cpus=4).cpus == 4
