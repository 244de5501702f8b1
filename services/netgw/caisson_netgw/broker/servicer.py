"""BrokerService, and the other services' methods that a proxy may call through the broker."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from ipaddress import IPv4Address
from typing import Any, NamedTuple

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.policy import parse_host
from caisson_lib.rpc.serve import service_of
from caisson_netgw.broker.audit_queue import SandboxRecords
from caisson_netgw.broker.issuer import Issuer, LeafKey
from caisson_netgw.broker.name_cache import NameCache
from caisson_netgw.broker.outside import Outside
from caisson_netgw.broker.proxies import Served
from caisson_netgw.link.calls import Handler, handler, path_of
from caisson_proto.netgw.v1 import broker_pb2 as pb
from caisson_proto.vault.v1 import gateway_pb2
from caisson_proto.vmm.v1 import response_pb2

_MAX_NAME = 253
# By service. Each is unary, and its request has a `sandbox_id`.
_PASSED_ON = {
    "vault": [service_of(gateway_pb2).methods_by_name[n] for n in ("GetRights", "RenewToken")],
    "vmm": service_of(response_pb2).methods,
}


class BrokerDeps(NamedTuple):
    worker_id: str
    channels: Mapping[str, grpc.aio.Channel]
    issuer: Issuer
    names: NameCache
    outside: Outside


def handlers_for(deps: BrokerDeps, sandboxes: Mapping[str, Served]) -> dict[bytes, Handler]:
    servicer = BrokerServicer(deps, sandboxes)
    own = [handler(method, getattr(servicer, method.name)) for method in service_of(pb).methods]
    passed_on = [
        handler(method, partial(servicer.pass_on, _caller(deps.channels[service], method)))
        for service, methods in _PASSED_ON.items()
        for method in methods
    ]
    return dict([*own, *passed_on])


def _caller(channel: grpc.aio.Channel, method: MethodDescriptor) -> Callable[[Any], Any]:
    return channel.unary_unary(
        path_of(method),
        request_serializer=GetMessageClass(method.input_type).SerializeToString,
        response_deserializer=GetMessageClass(method.output_type).FromString,
    )


class BrokerServicer:
    """Serves one proxy."""

    def __init__(self, deps: BrokerDeps, sandboxes: Mapping[str, Served]) -> None:
        self._deps = deps
        self._sandboxes = sandboxes
        self._key = LeafKey()

    def own_sandbox(self, sandbox_id: str) -> SandboxRecords:
        if not (sandbox := self._sandboxes.get(sandbox_id)):
            raise CaissonError(Reason.PERMISSION_DENIED, "This proxy does not serve that sandbox.")
        return sandbox.records

    def pass_on(self, call: Callable[[Any], Any], request: Any) -> Any:
        scope = self.own_sandbox(request.sandbox_id).scope
        for name, value in (("scope", scope), ("worker_id", self._deps.worker_id)):
            if hasattr(request, name):
                setattr(request, name, value)
        request.DiscardUnknownFields()
        return call(request)

    def Record(self, request: pb.RecordRequest) -> pb.RecordResponse | Awaitable[pb.RecordResponse]:
        records = self.own_sandbox(request.sandbox_id)
        if request.goes_out and not records.has_room:
            return _record_later(records, request)
        records.add(request.record)
        return pb.RecordResponse()

    async def UseSecrets(self, request: pb.UseSecretsRequest) -> pb.UseSecretsResponse:
        return pb.UseSecretsResponse(
            refusal=await self.own_sandbox(request.sandbox_id).use(request.use)
        )

    async def SignCertificate(
        self, request: pb.SignCertificateRequest
    ) -> pb.SignCertificateResponse:
        chain = await self._deps.issuer.chain(parse_host(request.host[: _MAX_NAME + 2]), self._key)
        return pb.SignCertificateResponse(private_key=self._key.der, chain=chain)

    def RememberName(self, request: pb.RememberNameRequest) -> pb.RememberNameResponse:
        scope = self.own_sandbox(request.sandbox_id).scope
        self._deps.names.remember(scope, IPv4Address(request.address), request.name[:_MAX_NAME])
        return pb.RememberNameResponse()

    async def RecallName(self, request: pb.RecallNameRequest) -> pb.RecallNameResponse:
        scope = self.own_sandbox(request.sandbox_id).scope
        name = await self._deps.names.recall(scope, IPv4Address(request.address))
        return pb.RecallNameResponse(name=name or "")

    async def VetAddresses(self, request: pb.VetAddressesRequest) -> pb.VetAddressesResponse:
        if len(request.addresses) > 8192:  # More than two DNS messages hold.
            raise CaissonError(Reason.POLICY_REFUSED, "The name has too many addresses.")
        await self._deps.outside.vet(request.addresses)
        return pb.VetAddressesResponse()

    async def Connect(self, request: pb.ConnectRequest) -> pb.ConnectResponse:
        try:
            connection = await self._deps.outside.connect(request.address, request.port)
        except OSError as error:
            return pb.ConnectResponse(failure=error.strerror or "No answer")
        return pb.ConnectResponse(descriptors=[connection.detach()])

    def CountResolvers(self, request: pb.CountResolversRequest) -> pb.CountResolversResponse:
        return pb.CountResolversResponse(count=len(self._deps.outside.resolvers))

    async def AskResolver(self, request: pb.AskResolverRequest) -> pb.AskResolverResponse:
        outside = self._deps.outside
        try:
            answer = await outside.ask_resolver(request.index, request.query, tcp=request.tcp)
        except OSError as error:
            raise CaissonError(Reason.UNAVAILABLE, error.strerror or "No answer") from None
        return pb.AskResolverResponse(answer=answer)


async def _record_later(records: SandboxRecords, request: pb.RecordRequest) -> pb.RecordResponse:
    await records.wait_for_room()
    records.add(request.record)
    return pb.RecordResponse()
