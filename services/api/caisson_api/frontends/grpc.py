"""The public gRPC front end."""

from collections import defaultdict
from contextlib import AbstractAsyncContextManager
from functools import partial
from types import SimpleNamespace

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor

from caisson_api.auth.authenticator import Authenticator
from caisson_api.model.rpcs import RPCS
from caisson_api.routing.router import Router
from caisson_lib.rpc.serve import Metadata, serve
from caisson_proto.api.v1.caller_pb2 import Caller


def serve_grpc(
    authenticator: Authenticator,
    router: Router,
    address: str,
    credentials: grpc.ServerCredentials | None = None,
) -> AbstractAsyncContextManager[int]:
    async def identify(method: MethodDescriptor, metadata: Metadata) -> Caller:
        return await authenticator.admit(RPCS[method.full_name], metadata)

    # By whether the client streams, and whether the server does.
    kinds = {
        (False, False): router.unary,
        (False, True): partial(router.server_stream, reattach=True),
        (True, False): router.client_stream,
        (True, True): router.bidi,
    }
    servicers: dict[ServiceDescriptor, SimpleNamespace] = defaultdict(SimpleNamespace)
    for method in (rpc.method for rpc in RPCS.values()):
        run = kinds[method.client_streaming, method.server_streaming]
        setattr(servicers[method.containing_service], method.name, run)
    return serve(address, servicers, identify, credentials=credentials)
