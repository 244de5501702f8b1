"""A scripted server on loopback, for the failures that a real one cannot be made to time."""

import base64
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest


@dataclass
class Received:
    method: str
    path: str
    query: dict
    body: bytes
    headers: object
    port: int
    target: str

    @property
    def json(self):
        return json.loads(self.body)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url = urlsplit(self.path)
        port = self.client_address[1]
        try:
            body = self.read_body()
        except ValueError:
            self.close_connection = True
            return
        request = Received(
            self.command, url.path, parse_qs(url.query), body, self.headers, port, self.path
        )
        self.server.received.append(request)
        steps = self.server.steps.get(f"{self.command} {url.path}")
        if steps:
            (steps.pop(0) if len(steps) > 1 else steps[0])(self)
        else:
            self.server.error("INTERNAL", f"unscripted: {self.command} {url.path}")(self)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def answer(self, status, chunks, whole=True):
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("X-Trace-Id", "trace1")
        self.end_headers()
        for chunk in chunks:
            if callable(chunk):
                chunk()
            else:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        if whole:
            self.wfile.write(b"0\r\n\r\n")
        self.close_connection = not whole

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Answers each route with its steps in turn, and then with the last one again and again."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.steps = {}
        self.received = []
        self.over = threading.Event()
        for route in ("POST /v1/sandboxes", "GET /v1/sandboxes/box1", "DELETE /v1/sandboxes/box1"):
            self.on(route, self.sandbox())

    def handle_error(self, *_):
        """A client that hangs up is part of many a script."""

    def on(self, route, *steps):
        self.steps[route] = list(steps)

    def saw(self, route):
        return [each for each in self.received if f"{each.method} {each.path}" == route]

    @staticmethod
    def reply(**fields):
        return lambda handler: handler.answer(200, [json.dumps(fields).encode()])

    @classmethod
    def sandbox(cls, **fields):
        return cls.reply(sandbox={"id": "box1", "state": "SANDBOX_STATE_RUNNING", **fields})

    @staticmethod
    def error(reason, message="No.", **more):
        body = json.dumps({"reason": f"ERROR_REASON_{reason}", "message": message, **more}).encode()
        return lambda handler: handler.answer(400, [body])

    @staticmethod
    def hang_up(handler):
        handler.close_connection = True

    @staticmethod
    def raw(*chunks, whole=True):
        return lambda handler: handler.answer(200, chunks, whole)

    @classmethod
    def stream(cls, *messages, whole=True):
        """A callable among the messages is called in its turn."""
        chunks = [m if callable(m) else f"data: {json.dumps(m)}\n\n".encode() for m in messages]
        return cls.raw(*chunks, *[b"event: end\ndata: {}\n\n"] * whole, whole=whole)

    @classmethod
    def process(cls, *output, offset=0, code=0):
        """Process 7's stdout from `offset`. With no `code`, the stream is cut after it."""
        messages = [{"event": {"started": 7}}]
        for data in output:
            if callable(data):
                messages.append(data)
            else:
                offset += len(data)
                event = {"stdout": base64.b64encode(data).decode(), "offset": str(offset)}
                messages.append({"event": event})
        ending = [] if code is None else [{"event": {"exited": {"code": code}}}]
        return cls.stream(*messages, *ending, whole=code is not None)


@pytest.fixture
def server(monkeypatch, tmp_path):
    with Server() as scripted:
        threading.Thread(target=scripted.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("CAISSON_URL", scripted.url)
        monkeypatch.setenv("CAISSON_API_KEY", "key1")
        monkeypatch.setenv("CAISSON_HOME", str(tmp_path / "home"))
        yield scripted
        scripted.over.set()
        scripted.shutdown()
