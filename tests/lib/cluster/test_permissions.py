from importlib import import_module
from pathlib import Path

import caisson_proto
from caisson_lib.cluster.identity import Kind
from caisson_lib.cluster.permissions import may_call

FOR_NETGW = ("OpenResponse", "ReadResponse", "WriteResponse")


def methods():
    for package in ("api", "scheduler", "vault", "vmm"):
        for path in Path(caisson_proto.__path__[0], package, "v1").glob("*_pb2.py"):
            file = import_module(f"caisson_proto.{package}.v1.{path.stem}").DESCRIPTOR
            for service in file.services_by_name.values():
                yield from service.methods


def test_no_call_is_left_out_of_a_cluster_by_oversight():
    """One machine checks no permissions, so its tests would not show it."""
    local = {m.name for m in methods() if not any(may_call(kind, m.full_name) for kind in Kind)}
    assert local == {"IssueRootKey", "Quiesce", *FOR_NETGW}


def test_a_worker_and_a_token_may_call_only_these():
    def open_to(kind):
        return {method.name for method in methods() if may_call(kind, method.full_name)}

    assert open_to(Kind.JOIN) == {"Join"}
    assert open_to(Kind.WORKER) == {
        *("Heartbeat", "Leave", "Renew", "GetAuthority", "IssueIntermediate"),
        *("GetRights", "WatchRights", "RecordEgress", "StreamEgress", "ResolveTemplate"),
        *("GetStoreKey", "MayBePlain", "FindResponse", "UpdateClaim", "RenewToken"),
    }


def test_the_api_stores_uploads_and_the_scheduler_does_all_else_on_a_worker():
    own = [method for method in methods() if method.full_name.startswith("caisson.vmm.")]
    assert [m.name for m in own if may_call(Kind.API, m.full_name)] == ["StoreUpload"]
    others = {m.name for m in own if not may_call(Kind.SCHEDULER, m.full_name)}
    assert others == {"StoreUpload", *FOR_NETGW}
