"""What tracing and metrics add to a call, against the cheapest call between two services."""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from statistics import median
from typing import Any

import grpc
import uvloop
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from caisson.cli.output import note
from caisson_bench.harness.figures import Figure
from caisson_lib.observability.instrument import INTERNAL, ServedCall
from caisson_lib.observability.trace_export import Exporter
from caisson_lib.observability.traceparent import HEADER, SpanContext
from caisson_lib.observability.tracing import current_span_context, export_with
from caisson_lib.rpc.dial import dial
from caisson_lib.rpc.serve import serve
from caisson_proto.api.v1 import file_pb2
from caisson_proto.api.v1.file_pb2_grpc import FileServiceStub

# Fewer than the exporter queues, so that none is dropped.
_CALLS = 2000
_BASELINE = "an empty call"
_HEADERS = {HEADER: SpanContext("ab" * 16, "cd" * 8, True).header}


class _Empty:
    def __getattr__(self, name: str) -> Callable[[object], Awaitable[object]]:
        async def answer(request: object) -> object:
            return file_pb2.StatFileResponse()

        return answer


def measure(samples: int) -> list[Figure]:
    note(f"telemetry: {samples} samples of {_CALLS} calls")
    with tempfile.TemporaryDirectory() as folder:
        rounds = uvloop.run(_rounds(f"unix:{folder}/socket", samples))
    call, off, on = map(median, zip(*rounds, strict=True))
    return [
        Figure("a call's ids and metrics, CPU time", off, "µs", _BASELINE, call, at_most=0.05),
        Figure("the same with its span exported", on, "µs", _BASELINE, call),
    ]


async def _rounds(address: str, samples: int) -> list[tuple[float, float, float]]:
    async def discard(request: bytes, context: object) -> bytes:
        return ExportTraceServiceResponse().SerializeToString()

    sink = grpc.aio.server()
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handlers: dict[str, Any] = {"Export": grpc.unary_unary_rpc_method_handler(discard)}
    sink.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    endpoint = f"http://127.0.0.1:{sink.add_insecure_port('127.0.0.1:0')}"
    await sink.start()
    servicers = {file_pb2.DESCRIPTOR.services_by_name["FileService"]: _Empty()}
    rounds = []
    async with serve(address, servicers), dial(address, "vmm") as channel:
        files, request = FileServiceStub(channel), file_pb2.StatFileRequest(path="a")
        for _ in range(samples):
            started = time.process_time()
            for _ in range(_CALLS):
                await files.StatFile(request)
            call = _each(started)
            rounds.append((call, _observed(), await asyncio.to_thread(_exported, endpoint)))
    await sink.stop(None)
    return rounds


def _observed() -> float:
    """All that a service does to observe a call, and to pass its trace on."""
    started = time.process_time()
    for _ in range(_CALLS):
        with ServedCall(INTERNAL, "caisson.api.v1.FileService/StatFile", _HEADERS):
            position = current_span_context()
            assert position and position.header
    return _each(started)


def _exported(endpoint: str) -> float:
    with closing(Exporter(endpoint, 1, {})) as exporter:
        export_with(exporter)
        started = time.process_time()
        _observed()
        export_with(None)
    return _each(started)


def _each(started: float) -> float:
    return (time.process_time() - started) / _CALLS * 1e6
