"""Serves gRPC with health, reflection, tracing, validation and typed errors.

A servicer is a plain object with one method for each RPC, taking only the request (or an async
iterator of requests). It is a coroutine, or an async generator for a server stream. It raises
`CaissonError`, and finds its caller with `current_caller()`.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from types import ModuleType
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from caisson_lib.base.errors import TRAILER, CaissonError, Reason
from caisson_lib.cluster.identity import Kind
from caisson_lib.cluster.permissions import MAY_FORWARD_CALLER, may_call
from caisson_lib.observability.instrument import ABANDONED, INTERNAL, ServedCall, outcome_of
from caisson_lib.observability.tracing import current_trace_id
from caisson_lib.rpc.caller import CALLER, METADATA_KEY
from caisson_lib.rpc.mtls_server import PEER, MtlsListener, check_own_name
from caisson_lib.rpc.validation import validate
from caisson_proto.api.v1.caller_pb2 import Caller

log = logging.getLogger(__name__)

Metadata = Mapping[str, Any]
Identify = Callable[[MethodDescriptor, Metadata], Awaitable[Caller | None]]
_Context = grpc.aio.ServicerContext[Any, Any]

# Without bandwidth probing, a stream's window stays at the lookahead, which bounds what a slow
# reader makes a service buffer.
FLOW_CONTROL = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1 << 20)]
# A host that dies closes no connection. These find it out in 15 s.
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
]
_CONNECTION_AGE = ("grpc.max_connection_age_ms", 120_000)
_HANDLERS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


async def _forwarded_caller(method: MethodDescriptor, metadata: Metadata) -> Caller | None:
    """Trusts a service on this host, and in a cluster a control service, to name the caller."""
    if (peer := PEER.get()) and peer.identity.kind not in MAY_FORWARD_CALLER:
        return None
    return Caller.FromString(metadata[METADATA_KEY]) if METADATA_KEY in metadata else None


def unexpected(name: str) -> CaissonError:
    """Logs the exception being handled, and gives the error that may be shown in its place."""
    log.exception("call failed", extra={"method": name})
    return CaissonError(
        Reason.INTERNAL, f"Internal error. Search the logs for trace id {current_trace_id()}."
    )


@asynccontextmanager
async def _call(
    method: MethodDescriptor, context: _Context, identify: Identify, mtls: MtlsListener | None
) -> AsyncIterator[None]:
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    protocol = INTERNAL if identify is _forwarded_caller else "grpc"
    name = f"{method.containing_service.full_name}/{method.name}"
    with ServedCall(protocol, name, metadata) as call:
        try:
            PEER.set(await mtls.authorize(method, context) if mtls else None)
            CALLER.set(await identify(method, metadata))
            yield
            return
        except CaissonError as raised:
            error = raised
        except Exception:
            if context.done():
                call.outcome = ABANDONED
                return
            error = unexpected(method.full_name)
        call.outcome = outcome_of(error)
    if method.client_streaming and not method.server_streaming:
        await _stop_sender(context)
    detail = error.to_proto()
    await context.abort(error.code, detail.message, ((TRAILER, detail.SerializeToString()),))


async def _stop_sender(context: _Context) -> None:
    """Asks a client to stop writing: grpc.aio loses the status of a call that ends mid-write."""
    with suppress(TimeoutError, grpc.aio.BaseError):
        async with asyncio.timeout(2):
            await context.send_initial_metadata(())
            while await context.read() is not grpc.aio.EOF:
                pass


def _handler(
    method: MethodDescriptor,
    run: Callable[[Any], Any],
    identify: Identify,
    mtls: MtlsListener | None,
) -> Any:
    async def each_checked(requests: AsyncIterator[Message], context: _Context) -> Any:
        async for request in requests:
            validate(request)
            if mtls and (peer := PEER.get()) and peer.identity.kind is Kind.WORKER:
                # Else a worker could outlast its dismissal by keeping a stream open.
                await mtls.authorize(method, context)
                check_own_name(request)
            yield request

    def checked(request: Any, context: _Context) -> Any:
        if method.client_streaming:
            return each_checked(request, context)
        validate(request)
        check_own_name(request)
        return request

    async def reply(request: Any, context: _Context) -> Any:
        async with _call(method, context, identify, mtls):
            return await run(checked(request, context))

    async def stream(request: Any, context: _Context) -> None:
        async with (
            _call(method, context, identify, mtls),
            aclosing(run(checked(request, context))) as responses,
        ):
            async for response in responses:
                try:
                    await context.write(response)
                except grpc.aio.InternalError:
                    raise asyncio.CancelledError from None  # The client has gone.

    return _HANDLERS[method.client_streaming, method.server_streaming](
        stream if method.server_streaming else reply,
        request_deserializer=GetMessageClass(method.input_type).FromString,
        response_serializer=GetMessageClass(method.output_type).SerializeToString,
    )


def _refusal(method: MethodDescriptor, caller: Kind) -> Any:
    async def refuse(_: object, context: _Context) -> None:
        async with _call(method, context, _forwarded_caller, None):
            raise CaissonError(
                Reason.PERMISSION_DENIED, f"The {caller} may not call {method.name}."
            )

    return _HANDLERS[method.client_streaming, method.server_streaming](refuse)


def service_of(file: ModuleType) -> ServiceDescriptor:
    services: list[ServiceDescriptor] = list(file.DESCRIPTOR.services_by_name.values())
    (service,) = services
    return service


@asynccontextmanager
async def serve(
    address: str,
    servicers: Mapping[ServiceDescriptor, object],
    identify: Identify = _forwarded_caller,
    mtls: MtlsListener | None = None,
    credentials: grpc.ServerCredentials | None = None,
    caller: Kind | None = None,
) -> AsyncIterator[int]:
    """Serves until the block ends, and gives the port. Enter it last: it reports health at once.

    With `caller`, the address is that service's alone, and takes only the calls that it may make.
    """
    options = [*FLOW_CONTROL, ("grpc.so_reuseport", 0)]
    if mtls:
        options += [*KEEPALIVE, _CONNECTION_AGE] if mtls.replicated else KEEPALIVE
    server = grpc.aio.server(options=options)
    for service, servicer in servicers.items():
        handlers = {
            method.name: _handler(method, getattr(servicer, method.name), identify, mtls)
            if caller is None or may_call(caller, method.full_name)
            else _refusal(method, caller)
            for method in service.methods
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.full_name, handlers)]
        )
    names = [service.full_name for service in servicers]
    status: Any = health.aio.HealthServicer()
    for name in names:
        await status.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    if credentials:
        port = server.add_secure_port(address, credentials)
    else:
        port = server.add_insecure_port(address)
    if mtls:
        try:
            server.add_secure_port(mtls.address, mtls.credentials())
        except RuntimeError:
            raise SystemExit(
                f"Cannot listen on {mtls.address}. Choose another host or port under [cluster], "
                "or stop what uses it."
            ) from None
    await server.start()
    log.info("serving", extra={"address": address})
    try:
        yield port
    finally:
        await status.enter_graceful_shutdown()
        await server.stop(grace=1)
