"""The public gRPC front end."""

from collections import defaultdict
from contextlib import AbstractAsyncContextManager
from functools import partial
from types import SimpleNamespace

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor

from caisson_api.model.contract import RPCS
from caisson_api.routing.router import Relay
from caisson_lib.rpc.serve import Metadata, serve
from caisson_proto.api.v1.caller_pb2 import Caller


def serve_grpc(
    relay: Relay, address: str, credentials: grpc.ServerCredentials | None = None
) -> AbstractAsyncContextManager[int]:
    async def identify(method: MethodDescriptor, metadata: Metadata) -> Caller:
        return await relay.admit(RPCS[method.full_name], metadata)

    servicers: dict[ServiceDescriptor, SimpleNamespace] = defaultdict(SimpleNamespace)
    for rpc in RPCS.values():
        method = rpc.method
        if method.client_streaming:
            run: object = partial(relay.converse if method.server_streaming else relay.upload, rpc)
        else:
            run = partial(relay.stream if method.server_streaming else relay.call, rpc)
        setattr(servicers[method.containing_service], method.name, run)
    return serve(address, servicers, identify, credentials=credentials)
