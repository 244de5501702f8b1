"""Servers in a sandbox, reached over HTTP, WebSocket and plain TCP."""

import asyncio
import hashlib
import random
import socket
import subprocess
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.sync.client import connect  # noqa: TID251 (without TLS)

from caisson import Sandbox
from tests.support.installation import PATIENCE, wait_for

WEB, ECHO, GARBAGE = 8000, 7000, 7001
SERVERS = r"""
import base64, hashlib, http.server, json, socketserver, threading, time

class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if key := self.headers["sec-websocket-key"]:
            return self.echo_one_frame(key)
        if self.path.startswith("/slow"):
            time.sleep(2)
        digest = hashlib.md5(self.rfile.read(int(self.headers["content-length"] or 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = json.dumps({"path": self.path, "md5": digest.hexdigest(), **headers}).encode()
        self.send_response(200)
        self.send_header("content-length", len(body))
        self.send_header("set-cookie", "guest=1")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def echo_one_frame(self, key):
        proof = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
        self.send_response(101)
        self.send_header("sec-websocket-accept", base64.b64encode(proof).decode())
        self.end_headers()
        kind, size, *mask = self.rfile.read(6)
        data = bytes(b ^ mask[i % 4] for i, b in enumerate(self.rfile.read(size & 127)))
        self.wfile.write(bytes([kind, len(data)]) + data + b"\x88\x00")
        self.close_connection = True

class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read())

class Garbage(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nX: " + b"x" * 10_000_000)

socketserver.TCPServer.request_queue_size = 512
for port, handler in ((7000, Echo), (7001, Garbage), (8000, Web)):
    server = socketserver.ThreadingTCPServer(("127.0.0.1", port), handler)
    threading.Thread(target=server.serve_forever).start()
"""


@pytest.fixture(scope="module")
def box(installation):
    with Sandbox.create() as box:
        box.processes.start(["python3", "-c", SERVERS])
        with box.ports.http(WEB) as web:
            wait_for(lambda: web.get("/").is_success, "the servers")
        yield box


@pytest.fixture
def stranger(installation):
    """It has no key."""
    with httpx.Client(base_url=installation.url, timeout=PATIENCE, trust_env=False) as client:
        yield client


def host_of(box, port=WEB):
    return {"host": urlsplit(box.ports.access(port).url).netloc}


def test_a_port_opens_to_its_own_token_alone(box, stranger):
    host, token = host_of(box), box.ports.access(WEB).token
    with Sandbox.create() as other:
        wrong = other.ports.access(WEB).token
    for headers in ({}, {"caisson-port-token": wrong}):
        assert stranger.get("/", headers=host | headers).status_code == 403
    body = random.Random(0).randbytes(3 << 20)
    seen = stranger.post(
        "/v1/a%2Fb?c=d", content=body, headers=host | {"caisson-port-token": token}
    )
    assert seen.json()["path"] == "/v1/a%2Fb?c=d" and token not in seen.text
    assert seen.json()["md5"] == hashlib.md5(body).hexdigest()

    box.set_ingress(public=True, host_header="app:${PORT}")
    wait_for(lambda: stranger.get("/", headers=host).is_success, "the port to open")
    assert stranger.get("/", headers=host).json()["host"] == "app:8000"
    box.set_ingress(public=False, host_header="")
    wait_for(lambda: stranger.get("/", headers=host).status_code == 403, "the port to close")


async def test_more_requests_than_connections_wait_their_turn(box, installation):
    token = box.ports.access(WEB).token
    native = host_of(box) | {"caisson-port-token": token}
    e2b = {
        "e2b-sandbox-id": box.id,
        "e2b-sandbox-port": str(WEB),
        "e2b-traffic-access-token": token,
    }
    paths = [f"/slow/{number}" for number in range(200)]
    async with httpx.AsyncClient(
        base_url=installation.url, timeout=PATIENCE, trust_env=False, limits=httpx.Limits()
    ) as web:
        replies = await asyncio.gather(
            *(web.get(path, headers=(native, e2b)[n % 2]) for n, path in enumerate(paths))
        )
    assert [reply.json().get("path") for reply in replies] == paths


def test_a_link_becomes_a_cookie_for_one_port(box, stranger, installation):
    link = urlsplit(installation.cli("url", box.id, WEB).stdout.strip())
    entry = stranger.get(f"/?{link.query}", headers={"host": link.netloc})
    assert (entry.status_code, entry.headers["location"]) == (307, "/")
    cookie = {"cookie": entry.headers["set-cookie"].partition(";")[0]}
    assert (
        "cookie" not in stranger.get("/", headers=host_of(box) | cookie).raise_for_status().json()
    )
    assert stranger.get("/", headers=host_of(box, ECHO) | cookie).status_code == 403


def test_ports_can_be_under_a_domain_behind_tls(box, stranger, installation):
    def serve_at(url):
        installation.configure({"api": {"ingress_url": url}})
        installation.kill("api")
        installation.wait_ready("api")

    local = host_of(box)
    serve_at("https://boxes.example.test")
    try:
        access = box.ports.access(WEB)
        assert access.url == f"https://{WEB}-{box.id}.boxes.example.test"
        entry = stranger.get(f"/?{urlsplit(access.link).query}", headers=host_of(box))
        cookie = entry.headers["set-cookie"]
        assert cookie.startswith("__Host-") and "; Secure" in cookie
        allowed = {"cookie": cookie.partition(";")[0]}
        assert stranger.get("/page", headers=host_of(box) | allowed).json()["path"] == "/page"
        assert stranger.get("/page", headers=local | allowed).status_code == 404
    finally:
        serve_at(installation.url.replace("127.0.0.1", "localhost"))


def test_a_guests_page_is_inert_on_the_apis_origin(box, stranger):
    with box.ports.http(WEB) as web:
        shared = web.get("/").headers
    assert shared["content-security-policy"] == "sandbox" and "set-cookie" not in shared
    token = {"caisson-port-token": box.ports.access(WEB).token}
    own = stranger.get("/", headers=host_of(box) | token).headers
    assert own["set-cookie"] == "guest=1" and "content-security-policy" not in own


def test_a_websocket_wakes_the_sandbox(box, installation):
    access, api = box.ports.access(WEB), urlsplit(installation.url)
    box.pause()
    with connect(
        access.url.replace("http", "ws", 1),
        sock=socket.create_connection((api.hostname, api.port)),
        additional_headers={"Caisson-Port-Token": access.token},
        open_timeout=PATIENCE,
    ) as talk:
        talk.send("hello")
        assert talk.recv() == "hello"


@pytest.mark.parametrize(
    ("port", "cause"), [(9, "Nothing in the sandbox"), (GARBAGE, "valid HTTP")]
)
def test_a_server_that_is_absent_or_broken_is_a_bad_gateway(box, port, cause):
    with box.ports.http(port) as web:
        reply = web.get("/")
    assert reply.status_code == 502 and cause in reply.json()["message"]


def test_forward_carries_tcp_and_its_half_close(box, installation):
    data = random.Random(1).randbytes(5 << 20)
    argv = installation.argv("forward", box.id, ECHO, "--local-port", 0)
    with subprocess.Popen(argv, env=installation.env, stdout=subprocess.PIPE, text=True) as command:
        try:
            host, port = command.stdout.readline().strip().split(":")
            with socket.create_connection((host, int(port)), PATIENCE) as connection:
                connection.sendall(data)
                connection.shutdown(socket.SHUT_WR)
                assert connection.makefile("rb").read() == data
        finally:
            command.terminate()
