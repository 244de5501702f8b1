"""Debian's docker-registry, over TLS and behind a login, on port 5000 of a test namespace."""

import base64
import json
import shutil
import ssl
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from urllib.parse import parse_qs, urlsplit

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature

from caisson_bench.harness.processes import listens, serving
from tests.support.registry.images import INDEX, MANIFEST, digest, from_debian, index

HOST = "registry.test"
ADDRESS = f"{HOST}:5000"
TOKEN_PORT = 5001
LOGIN = ("builder", "open-sesame-4711")
# Basic authentication takes this one too, and the token service does not.
OTHER_LOGIN = ("operator", LOGIN[1])
IDENTITY_TOKEN = "refresh-me-0815"
_BCRYPT = "$2b$04$OGsdW4tnibNrbAOtML2Csen6q2RPKwIkhGsUefuK3uekzYBfScg2S"
BASIC = "Basic " + base64.b64encode(":".join(LOGIN).encode()).decode()


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True


def program():
    script = "mv tree/usr/bin/docker-registry result"
    return from_debian("test-registry", {"tree": ["docker-registry"]}, script)


def _part(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def token(certificate, repository, actions):
    """A JWT, signed with the registry's own TLS key."""
    pem = certificate.read_bytes()
    leaf = x509.load_pem_x509_certificate(pem).public_bytes(serialization.Encoding.DER)
    header = {"typ": "JWT", "alg": "ES256", "x5c": [base64.b64encode(leaf).decode()]}
    access = [{"type": "repository", "name": repository, "actions": actions}]
    claims = {"iss": HOST, "aud": HOST, "exp": int(time.time()) + 3600, "access": access}
    signed = b".".join(_part(json.dumps(each).encode()) for each in (header, claims))
    key = serialization.load_pem_private_key(pem, None)
    r, s = decode_dss_signature(key.sign(signed, ec.ECDSA(hashes.SHA256())))
    return (signed + b"." + _part(r.to_bytes(32) + s.to_bytes(32))).decode()


@contextmanager
def https_server(namespace, certificate, port, respond):
    """`respond` takes the request, and gives a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = respond(self)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with handling(namespace, certificate, port, Handler):
        yield


@contextmanager
def handling(namespace, certificate, port, handler):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    with namespace.entered():
        server = _Server(("", port), handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield
        finally:
            server.shutdown()


class Registry:
    def __init__(self, namespace, http, certificate, tokens, log, token_requests):
        self._namespace = namespace
        self._http = http
        self._certificate = certificate
        self._tokens = tokens
        self.log = log
        # The login, or else None, that each request to the token service came with.
        self.token_requests = token_requests

    def push(self, name, *images):
        """Several images get an index. Gives the reference."""
        repository, tag = name.split(":")
        bearer = f"Bearer {token(self._certificate, repository, ['push', 'pull'])}"
        self._http.headers["authorization"] = bearer if self._tokens else BASIC

        def put_manifest(version, media_type, content):
            path, headers = f"/v2/{repository}/manifests/{version}", {"content-type": media_type}
            self._http.put(path, content=content, headers=headers).raise_for_status()

        with self._namespace.entered():
            for image in images:
                for blob in (image.config, *image.layers):
                    begun = self._http.post(f"/v2/{repository}/blobs/uploads/").raise_for_status()
                    url = f"{begun.headers['location']}&digest={digest(blob)}"
                    self._http.put(url, content=blob).raise_for_status()
                put_manifest(
                    digest(image.manifest) if images[1:] else tag, MANIFEST, image.manifest
                )
            if images[1:]:
                put_manifest(tag, INDEX, index(*images))
        return f"{ADDRESS}/{name}"


def _token_service(certificate, requests):
    """Anyone may pull from `public/`."""

    def respond(request):
        query = parse_qs(urlsplit(request.path).query)
        login, known, field = request.headers["authorization"], (None, BASIC), "token"
        if request.command == "POST":
            query = parse_qs(request.rfile.read(int(request.headers["content-length"])).decode())
            if query["grant_type"] != ["refresh_token"] or "client_id" not in query:
                return 400, {}, b""
            login, known, field = query["refresh_token"][0], (IDENTITY_TOKEN,), "access_token"
        requests.append(login)
        _, repository, _ = query["scope"][0].split(":")
        if login not in known or query["service"] != [HOST]:
            return 401, {}, b""
        actions = ["pull"] if login or repository.startswith("public/") else []
        return 200, {}, json.dumps({field: token(certificate, repository, actions)}).encode()

    return respond


@contextmanager
def registry(namespace, authority, tokens=False, names=()):
    """It wants `LOGIN`: as Basic authentication or, like Docker Hub, at a token service."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="caisson-registry-")))
        certificate = authority.issue([HOST, *names])
        (folder / "logins").write_text(f"{LOGIN[0]}:{_BCRYPT}\n{OTHER_LOGIN[0]}:{_BCRYPT}\n")
        token_requests = []
        auth = {"htpasswd": {"realm": "test", "path": folder / "logins"}}
        if tokens:
            realm = f"https://{HOST}:{TOKEN_PORT}/token"
            trust = {"service": HOST, "issuer": HOST, "rootcertbundle": authority.root}
            auth = {"token": {"realm": realm, **trust}}
            service = _token_service(certificate, token_requests)
            stack.enter_context(https_server(namespace, certificate, TOKEN_PORT, service))
        tls = {"certificate": certificate, "key": certificate}
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": folder / "data"}},
            "http": {"addr": ":5000", "tls": tls, "relativeurls": True},
            "auth": auth,
        }
        (folder / "config.yml").write_text(json.dumps(config, default=str))
        shutil.copyfile(program(), folder / "registry")
        (folder / "registry").chmod(0o700)
        argv, log = [folder / "registry", "serve", folder / "config.yml"], folder / "registry.log"
        ready = lambda: listens(namespace, "127.0.0.1", 5000)  # noqa: E731
        stack.enter_context(serving(namespace, argv, log=log, ready=ready, env={}))
        context = ssl.create_default_context(cafile=authority.root)
        context.check_hostname = False
        http = httpx.Client(
            base_url="https://127.0.0.1:5000", verify=context, trust_env=False, timeout=120
        )
        yield Registry(
            namespace, stack.enter_context(http), certificate, tokens, log, token_requests
        )
