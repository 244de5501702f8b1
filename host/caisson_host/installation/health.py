"""Asks an installation's services how they are."""

from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from caisson_lib.base.home import Home
from caisson_lib.rpc.caller import METADATA_KEY
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.route_pb2 import ROLE_READ
from caisson_proto.api.v1.worker_pb2 import ListWorkersRequest, Worker
from caisson_proto.api.v1.worker_pb2_grpc import WorkerServiceStub

TIMEOUT_SECONDS = 30.0
AS_READER = ((METADATA_KEY, Caller(role=ROLE_READ).SerializeToString()),)
# A pool of its own, or gRPC would remember a refused connection and back off.
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def connect(home: Home, service: str) -> grpc.Channel:
    """Calls on it fail at once if the service is not there."""
    return grpc.insecure_channel(home.socket(service), _OPTIONS)


def is_serving(home: Home, service: str) -> bool:
    with connect(home, service) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            answer = stub.Check(health_pb2.HealthCheckRequest(), timeout=TIMEOUT_SECONDS)
        except grpc.RpcError:
            return False
    return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)


def reported_worker(home: Home, worker_id: str, since: float = 0) -> Worker | None:
    """The worker, if it is online and has reported to the scheduler since the given time."""
    with connect(home, "scheduler") as channel:
        try:
            answer = WorkerServiceStub(channel).ListWorkers(
                ListWorkersRequest(), timeout=TIMEOUT_SECONDS, metadata=AS_READER
            )
        except grpc.RpcError:
            return None
    for worker in answer.workers:
        fresh = worker.heartbeat_time.ToNanoseconds() / 1e9 >= since
        if worker.id == worker_id and worker.online and fresh:
            return worker
    return None
