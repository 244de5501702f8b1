"""A real OpenTelemetry Collector, and a tap that keeps a copy of what is sent to it.

The collector is `otel-tui`: the Collector's own OTLP receiver, with a terminal as its exporter.
"""

import fcntl
import os
import pty
import socket
import struct
import subprocess
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import grpc
import pyte
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.conda import conda_bin
from tests.support.installation import wait_for

_ROWS, _COLUMNS = 60, 220


def collector_program():
    return conda_bin("otel-tui=0.7.1") / "otel-tui"


class Terminal:
    def __init__(self, descriptor, address):
        self.address = address
        self._descriptor = descriptor
        self._screen = pyte.Screen(_COLUMNS, _ROWS)
        self._lock = threading.Lock()

    def follow(self):
        stream = pyte.ByteStream(self._screen)
        with suppress(OSError):
            while output := os.read(self._descriptor, 65536):
                with self._lock:
                    stream.feed(output)

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    @property
    def text(self):
        with self._lock:
            return "\n".join(self._screen.display)


@contextmanager
def real_collector(token):
    """It wants the token as a bearer's."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, unused = a.getsockname()[1], b.getsockname()[1]
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", _ROWS, _COLUMNS, 0, 0))
    options = ["--host=127.0.0.1", f"--grpc={port}", f"--http={unused}"]
    process = subprocess.Popen(
        ["setsid", "--ctty", collector_program(), *options, "--disable-internal-metrics"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env={"TERM": "xterm", "LANG": "C.UTF-8", "PATH": os.environ["PATH"], "AUTH_TOKEN": token},
    )
    os.close(theirs)
    terminal = Terminal(ours, f"127.0.0.1:{port}")
    reader = threading.Thread(target=terminal.follow, daemon=True)
    reader.start()
    try:
        wait_for(lambda: "Traces (t)" in terminal.text, "the collector", 60)
        yield terminal
    finally:
        process.kill()
        process.wait()
        reader.join()
        os.close(ours)


def _plain(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


class Tap(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, onward):
        self._onward = onward
        self.endpoint = ""
        self.requests = []

    def Export(self, request, context):
        if self._onward:
            key = [pair for pair in context.invocation_metadata() if pair[0] == "authorization"]
            answer = self._onward.Export(request, 30, metadata=key, wait_for_ready=True)
            assert not answer.partial_success.rejected_spans
        self.requests.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    @property
    def raw(self):
        return b"".join(request.SerializeToString() for request in list(self.requests))

    def spans(self, trace_id=None):
        return [
            SimpleNamespace(
                service=_plain(batch.resource.attributes)["service.name"],
                trace_id=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                name=span.name,
                attributes=_plain(span.attributes),
                failed=span.status.code == span.status.STATUS_CODE_ERROR,
            )
            for request in list(self.requests)
            for batch in request.resource_spans
            for scope in batch.scope_spans
            for span in scope.spans
            if trace_id in (None, span.trace_id.hex())
        ]


@contextmanager
def tap(onward=None, socket_path=None):
    """With the address of a collector, it passes on each export and keeps those that it accepts."""
    channel = onward and grpc.insecure_channel(onward, [("grpc.enable_http_proxy", 0)])
    if channel:
        grpc.channel_ready_future(channel).result(60)
    servicer = Tap(channel and trace_service_pb2_grpc.TraceServiceStub(channel))
    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(servicer, server)
    if socket_path:
        servicer.endpoint = f"unix:{socket_path}"
        server.add_insecure_port(servicer.endpoint)
    else:
        servicer.endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield servicer
    finally:
        server.stop(None).wait()
        if channel:
            channel.close()
