"""A registry on loopback, through which BuildKit gets every image from the host.

A source policy turns each image's name into a path here: `HOST:PORT/NAME` is `HOST/pPORT/NAME`,
under a secret folder.
"""

import json
import re
import secrets
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import BASE_IMAGE, StepError, host
from .template_images import TemplateImages

_PORT = 49983
_ADDRESS = f"127.0.0.1:{_PORT}"
# Steps share the network, and could signal to a registry by what they have the host fetch. A new
# path also has BuildKit ask for a pinned image that it holds, so that the login is checked.
_TOKEN = secrets.token_hex(16)
# Rules are applied until none matches, so this one leaves out hosts that start with 127.
_TO_RELAY = (
    r"^docker-image://((?:[^1]|1[^2]|12[^7])[^/:]*):?(\d*)/(.*)$",
    f"docker-image://{_ADDRESS}/{_TOKEN}/${{1}}/p${{2}}/${{3}}",
)
_TEMPLATES = "docker.io/library/template"
_PATH = re.compile(rf"/v2/{_TOKEN}/([^/]+)/p(\d*)/(.+)/(manifests|blobs)/([^/?]+)(?:\?.*)?")
_RELAYED = re.compile(rf"(?:https?://)?{re.escape(_ADDRESS)}/(?:v2/)?{_TOKEN}/([^/]+)/p(\d*)/")
_MAX_TAG = 128
_TLS_HANDSHAKE = b"\x16"


class Relay(ThreadingHTTPServer):
    def __init__(self, templates: TemplateImages, base: Sequence[str] | None = None) -> None:
        """`base` is the repository, and the tag or digest, of the image on the new disk."""
        super().__init__(("127.0.0.1", _PORT), _Handler)
        self.templates = templates
        # Why the host refused each repository. BuildKit hears only that it did.
        self.refusals: dict[str, str] = {}
        self._rules = [_TO_RELAY]
        self._base = None
        if base:
            repository, version = base
            # What stands for the image has another digest, so it must be asked for by a tag.
            self._base = repository, version.replace(":", "-")[:_MAX_TAG]
            if ":" in version:
                pinned = f"^docker-image://{re.escape(repository)}(:[^@/]*)?@{version}$"
                self._rules.insert(0, (pinned, "docker-image://" + ":".join(self._base)))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def source_policy(self) -> dict[str, object]:
        rules = [
            {
                "action": "CONVERT",
                "selector": {"identifier": pattern, "match_type": "REGEX"},
                "updates": {"identifier": replacement},
            }
            for pattern, replacement in self._rules
        ]
        return {"rules": rules}

    def manifest(self, repository: str, version: str) -> tuple[str, bytes]:
        if (repository, version) == self._base:
            return self.templates.manifest(BASE_IMAGE)
        if repository == _TEMPLATES or self.templates.has(version):
            return self.templates.manifest(version)
        by_digest = {"name": repository, "digest": version}
        asked = by_digest if ":" in version else {"name": f"{repository}:{version}"}
        header, document = host.call("manifest", **asked)
        return header["digest"], document


def with_real_names(text: str) -> str:
    return _RELAYED.sub(lambda match: f"{_host(match[1], match[2])}/", text)


def _host(name: str, port: str) -> str:
    return f"{name}:{port}" if port else name


def _media_type(document: bytes) -> str:
    fields = json.loads(document)
    kind = "index" if "manifests" in fields else "manifest"
    return str(fields.get("mediaType") or f"application/vnd.oci.image.{kind}.v1+json")


class _Handler(BaseHTTPRequestHandler):
    server: Relay

    def handle(self) -> None:
        with suppress(ConnectionError):
            # dockerd tries HTTPS first.
            if self.rfile.peek(1).startswith(_TLS_HANDSHAKE):  # type: ignore[attr-defined]
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    def do_GET(self) -> None:
        if not (match := _PATH.fullmatch(self.path)):
            return self.send_error(404)
        repository, version = f"{_host(match[1], match[2])}/{match[3]}", match[5]
        try:
            if match[4] == "manifests":
                digest, document = self.server.manifest(repository, version)
                self._send(digest, len(document), [document], _media_type(document))
            elif repository == _TEMPLATES or self.server.templates.has(version):
                self._send(version, len(blob := self.server.templates.blob(version)), [blob])
            else:
                with host.answer("blob", name=repository, digest=version) as (header, body):
                    self._send(version, header["size"], body)
        except StepError as error:
            self.server.refusals.setdefault(repository, str(error))
            self.send_error(404)

    do_HEAD = do_GET

    def _send(
        self, digest: str, size: int, body: Iterable[bytes], kind: str = "application/octet-stream"
    ) -> None:
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(size))
        self.send_header("Docker-Content-Digest", digest)
        self.end_headers()
        for chunk in body if self.command == "GET" else ():
            self.wfile.write(chunk)

    def log_message(self, format: str, *args: object) -> None:
        pass
