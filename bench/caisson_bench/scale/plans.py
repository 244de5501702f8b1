"""How many rows each statement reads, from PostgreSQL's own EXPLAIN ANALYZE of all that it runs."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import grpc

from caisson_bench.scale.calls import Api
from caisson_bench.scale.cluster import Cluster
from caisson_bench.scale.history import TABLES
from caisson_bench.scale.rounds import REQUESTS
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.scheduler.v1.fleet_pb2 import ListSandboxIdsRequest
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub

_EXPLAIN = {
    "session_preload_libraries": "auto_explain",
    "auto_explain.log_min_duration": "0",
    "auto_explain.log_analyze": "on",
    "auto_explain.log_timing": "off",
    "auto_explain.log_nested_statements": "on",
    "auto_explain.log_format": "json",
}
_PLAN = re.compile(r"plan:\n(\t\{\n.*?\n\t\})", re.DOTALL)
_READ = ("Actual Rows", "Rows Removed by Filter", "Rows Removed by Index Recheck")
# After five runs of a statement PostgreSQL may change to one plan for all values.
_REPEATS = 7


def _rows_read(node: Mapping[str, Any]) -> int:
    scans = node["Node Type"].endswith("Scan") and node.get("Relation Name") in TABLES
    own = sum(node.get(key, 0) for key in _READ) * node["Actual Loops"] if scans else 0
    return int(own) + sum(map(_rows_read, node.get("Plans", ())))


@contextmanager
def explained(cluster: Cluster) -> Iterator[dict[str, int]]:
    """After the block, the most rows of history's tables that each statement in it read.

    It sees only connections that are made in the block.
    """
    most: dict[str, int] = {}
    alter, log = f"ALTER DATABASE {cluster.name}", cluster.site.postgres_log
    cluster.sql("".join(f"{alter} SET {key} = '{value}';" for key, value in _EXPLAIN.items()))
    start = log.stat().st_size
    try:
        yield most
    finally:
        cluster.sql(f"{alter} RESET ALL")
    for text in _PLAN.findall(log.read_bytes()[start:].decode()):
        plan = json.loads(text)
        statement = " ".join(plan["Query Text"].split())
        most[statement] = max(most.get(statement, 0), _rows_read(plan["Plan"]))


def _lists(*choices: str) -> list[str]:
    """Each filter matches next to nothing, so that no scan is cut short by a full page."""
    lately = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    filters = ("", "labels=job=1", "template=none", f"created_since={lately}")
    return [
        *(
            f"/v1/sandboxes?{'&'.join(filter(None, (states, only, order)))}"
            for states in choices
            for only in filters
            for order in ("page_size=10", "page_size=10&oldest_first=true")
        ),
        *("/v1/snapshots", "/v1/volumes", "/v1/templates"),
    ]


def _tenant(api: Api) -> Api:
    api.call("POST", "/v1/scopes/create", {"scope": "tenant"})
    made = api.call("POST", "/v1/keys", {"scope": "tenant", "role": "ROLE_READ"})
    return api.with_key(made["token"])


def rows_read(cluster: Cluster) -> dict[str, int]:
    """By statement: those of a start, the periodic work, creates, deletes and lists."""
    with explained(cluster) as most, cluster.running() as running:
        api, tenant = running.api, _tenant(running.api)
        with grpc.insecure_channel(cluster.scheduler_socket()) as channel:
            for _ in range(_REPEATS):
                for request in REQUESTS.values():
                    api.delete(api.create(request))
                FleetServiceStub(channel).ListSandboxIds(ListSandboxIdsRequest(limit=100))
                api.workers()
        for caller in (api, tenant):
            for path in _lists("", "states=SANDBOX_STATE_LOST"):
                for _ in range(_REPEATS):
                    caller.call("GET", path)
        time.sleep(SchedulerSettings().reconcile_seconds)
    return most


def rows_searched(cluster: Cluster) -> dict[str, int]:
    """The same for lists that ask for ended sandboxes, whose filters have no index."""
    with explained(cluster) as most, cluster.running() as running:
        for path in _lists("states=SANDBOX_STATE_DELETED"):
            running.api.call("GET", path)
    return most
