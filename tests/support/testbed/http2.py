"""An HTTP/2 server that checks no header, and answers one stream at a time."""

from collections import deque
from contextlib import suppress

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError, StreamClosedError

from tests.support.testbed.messages import Request


def serve(stream, respond):
    with suppress(ProtocolError, EOFError):
        _Connection(stream).run(respond)


def _fields(fields):
    return [(name.lower(), str(value)) for name, value in fields.items()]


class _Connection:
    def __init__(self, stream):
        self._stream = stream
        self._h2 = H2Connection(
            H2Configuration(
                client_side=False, header_encoding="latin-1", validate_inbound_headers=False
            )
        )
        self._requests = {}
        self._complete = deque()

    def run(self, respond):
        self._h2.initiate_connection()
        while True:
            while not self._complete:
                self._receive()
            number = self._complete.popleft()
            with suppress(StreamClosedError):
                request = self._requests.pop(number)
                self._write(number, respond(request), head_only=request.sent_method == "HEAD")

    def _flush(self):
        self._stream.send(self._h2.data_to_send())

    def _receive(self):
        self._flush()
        if not (data := self._stream.reader.read1(1 << 16)):
            raise EOFError
        for event in self._h2.receive_data(data):
            match event:
                case events.RequestReceived(stream_id=number, headers=headers):
                    method, path = (dict(headers).get(name, "") for name in (":method", ":path"))
                    self._requests[number] = Request(
                        self._stream.address, self._stream.tls, "HTTP/2", method, path, headers
                    )
                case events.DataReceived(stream_id=number):
                    self._requests[number].add(event.data)
                    self._h2.acknowledge_received_data(event.flow_controlled_length, number)
                case events.StreamEnded(stream_id=number):
                    self._complete.append(number)

    def _write(self, number, response, head_only):
        if response.early_hints:
            self._h2.send_headers(number, [(":status", "103"), *_fields(response.early_hints)])
        length = {"content-length": len(response.body)} if response.sized else {}
        head = _fields({":status": response.status} | response.headers | length)
        self._h2.send_headers(number, head, end_stream=head_only)
        self._flush()
        if head_only:
            return
        for piece in map(memoryview, response.pieces):
            while piece:
                while (window := self._h2.local_flow_control_window(number)) <= 0:
                    self._receive()
                size = min(window, self._h2.max_outbound_frame_size)
                self._h2.send_data(number, bytes(piece[:size]))
                piece = piece[size:]
            self._flush()
        if response.trailers:
            self._h2.send_headers(number, _fields(response.trailers), end_stream=True)
        else:
            self._h2.end_stream(number)
        self._flush()
