"""The public RPCs, read from the protos' descriptors, and the service that answers each."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from caisson_proto.api.v1 import route_pb2

_FILES = {
    "scheduler": (
        "sandbox",
        "snapshot",
        "volume",
        "recording",
        "template",
        "build",
        "worker",
        "quota",
        "tenant",
        "store",
    ),
    "vmm": ("process", "file", "tunnel", "code"),
    "api": ("port",),
    "vault": ("key", "scope", "secret", "audit", "advice", "join"),
}


@dataclass(frozen=True, eq=False)
class Rpc:
    method: MethodDescriptor
    route: route_pb2.Route
    backend: str
    request: type[Message]
    response: type[Message]

    @property
    def name(self) -> str:
        """As gRPC and traces spell it."""
        return f"{self.method.containing_service.full_name}/{self.method.name}"


def _read() -> Iterator[Rpc]:
    for backend, files in _FILES.items():
        for file in files:
            module = importlib.import_module(f"caisson_proto.api.v1.{file}_pb2")
            for service in module.DESCRIPTOR.services_by_name.values():
                for method in service.methods:
                    route = method.GetOptions().Extensions[route_pb2.route]
                    if not (route.role and route.method and route.path):
                        raise ValueError(f"{method.full_name} needs a route with a role.")
                    request, response = method.input_type, method.output_type
                    yield Rpc(
                        method, route, backend, GetMessageClass(request), GetMessageClass(response)
                    )


RPCS = {rpc.method.full_name: rpc for rpc in _read()}
RPC_OF = {rpc.request: rpc for rpc in RPCS.values()}
