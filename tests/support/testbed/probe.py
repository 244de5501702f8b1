"""The test's side of the prober: sockets that are really in a guest, and HTTP over them."""

import ast
import http.client
import io
import itertools
from contextlib import contextmanager, suppress
from pathlib import Path

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from caisson_host.installation import health
from caisson_proto.api.v1.process_pb2 import SendInputRequest
from caisson_proto.api.v1.process_pb2_grpc import ProcessServiceStub

PATIENCE = 60
_numbers = itertools.count()


class GuestError(OSError):
    """A socket call failed in the guest."""


class GuestTimeoutError(Exception):
    """Not a refusal: those must be prompt."""


class Probe:
    def __init__(self, box, pid=None, within=()):
        """Starts a prober, or takes up one that lived through a suspend or was forked.

        `within` is a command that runs another, such as `docker run`.
        """
        self.box = box
        if pid is None:
            program = Path(__file__).with_name("prober.py").read_text()
            command = [*within, "python3", "-c", program]
            self._process = box.processes.start(command, user="root", open_stdin=True)
        else:
            self._process = box.processes.attach(pid)
        self.pid = self._process.pid
        self._send = self._process.send
        self._answers = self._read_answers()

    @contextmanager
    def past_the_api(self, home):
        """Takes orders through the vmm, since the api takes none while it cannot check keys."""
        with health.connect(home, "vmm") as channel:
            send_input = ProcessServiceStub(channel).SendInput
            self._send = lambda data: send_input(
                SendInputRequest(sandbox_id=self.box.id, pid=self.pid, data=data), timeout=PATIENCE
            )
            try:
                yield
            finally:
                self._send = self._process.send

    def _read_answers(self):
        unread = {"stdout": b"", "stderr": b""}
        for output in self._process.output():
            unread[output.stream] += output.data
            *lines, unread["stdout"] = unread["stdout"].split(b"\n")
            yield from (ast.literal_eval(line.decode()) for line in lines)
        raise RuntimeError(f"The prober ended: {unread['stderr'].decode()}")

    def call(self, function, *arguments):
        number = next(_numbers)
        self._send(f"{(number, function, arguments)!r}\n".encode())
        _, error, result = next(answer for answer in self._answers if answer[0] == number)
        if error:
            raise (GuestTimeoutError if error[0] == "TimeoutError" else GuestError)(
                ": ".join(error)
            )
        return result

    def resolve(self, name):
        return self.call("resolve", name)

    def placeholder(self, secret):
        return self.call("environment", secret)

    def tcp(self, host, port=80):
        return GuestSocket(self, self.call("connect", host, port))

    def tls(self, sni, *, at=None, port=443, alpn="http/1.1"):
        return GuestSocket(self, self.call("connect_tls", at or sni, port, sni, alpn))

    def udp(self, host, port):
        return GuestSocket(self, self.call("connect_udp", host, port))

    def listen_udp(self, port):
        return GuestSocket(self, self.call("listen_udp", port))

    def get(self, host, target="/", *, token=None, at=None):
        """An honest HTTPS request."""
        fields = [f"Authorization: Bearer {token}"] if token else []
        with self.tls(host, at=at) as connection:
            return connection.ask(request(host, target, *fields))


def request(host, target="/", *fields, method="GET", body=""):
    """The bytes of an HTTP/1.1 request. Nothing is checked, and no length is added."""
    lines = [f"{method} {target} HTTP/1.1", f"Host: {host}", *fields, "", body]
    return "\r\n".join(lines).encode("latin-1")


class GuestSocket:
    def __init__(self, probe, handle):
        self.handle = handle
        self.received = b""
        self._probe = probe
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._probe.call("close", self.handle)

    def send(self, data):
        self._probe.call("send", [self.handle], data)

    def receive(self, seconds=PATIENCE):
        data = self._probe.call("receive", self.handle, seconds)
        self.received += data
        return data

    def receive_until(self, text):
        while text not in self.received:
            if not self.receive():
                raise GuestError("The connection was closed.")

    def drain(self):
        """Reads until the other side closes or resets the connection."""
        with suppress(GuestError):
            while self.receive():
                pass

    def finish_sending(self):
        self._probe.call("finish_sending", self.handle)

    def ask(self, data):
        self.send(data)
        return self.response()

    def response(self):
        """The next HTTP/1.1 response, with its `body` read."""
        response = http.client.HTTPResponse(self)
        try:
            response.begin()
            response.body = response.read()
        except http.client.HTTPException as error:
            raise GuestError(repr(error)) from None
        return response

    def makefile(self, _):
        return _Reader(self)

    def take(self, size):
        self._unread = self._unread or self.receive()
        data, self._unread = self._unread[:size], self._unread[size:]
        return data


class _Reader(io.RawIOBase):
    """Reads no further than it is asked to, so the next response is left whole."""

    def __init__(self, source):
        self._source = source

    def read(self, size=-1):
        data = b""
        while len(data) != size and (
            more := self._source.take(size - len(data) if size > 0 else 1)
        ):
            data += more
        return data


class Http2:
    """A client that sends whatever headers it is given."""

    def __init__(self, connection):
        self._connection = connection
        self._h2 = H2Connection(
            H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
        )
        self._h2.initiate_connection()

    def ask(self, authority, path="/", *fields, method="GET", body=b""):
        """Gives every header and byte of the answer, joined."""
        number = self._h2.get_next_available_stream_id()
        start = {":method": method, ":scheme": "https", ":authority": authority, ":path": path}
        self._h2.send_headers(number, [*start.items(), *fields], end_stream=not body)
        if body:
            self._h2.send_data(number, body, end_stream=True)
        answer = b""
        while True:
            if outgoing := self._h2.data_to_send():
                self._connection.send(outgoing)
            if not (data := self._connection.receive()):
                return answer
            for event in self._h2.receive_data(data):
                answer += b"".join(b"%s: %s\n" % field for field in getattr(event, "headers", []))
                answer += event.data if isinstance(event, events.DataReceived) else b""
                ended = isinstance(event, events.StreamEnded | events.StreamReset)
                if isinstance(event, events.ConnectionTerminated) or (
                    ended and event.stream_id == number
                ):
                    return answer
