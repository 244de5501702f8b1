"""Docker Hub as a pull meets it: a registry, a token service and a CDN, each under its own name."""

import hashlib
import json
import re

from tests.support.testbed.messages import Response

_REGISTRY, _AUTH, _CDN = (
    "registry-1.docker.io",
    "auth.docker.io",
    "production.cloudfront.docker.com",
)
_TOKEN = "anonymous-token"
_CHALLENGE = f'Bearer realm="https://{_AUTH}/token",service="registry.docker.io"'
_OBJECT = re.compile(r"/v2/library/(.+)/(manifests|blobs)/([^/]+)")


def _digest(blob):
    return f"sha256:{hashlib.sha256(blob).hexdigest()}"


class DockerHub:
    sites = (_REGISTRY, _AUTH, _CDN)

    def __init__(self):
        self._manifests = {}
        self._blobs = {}

    def publish(self, images):
        """Takes official images by `name:tag`."""
        for name, image in images.items():
            self._manifests[name] = self._manifests[_digest(image.manifest)] = image.manifest
            self._blobs |= {_digest(blob): blob for blob in (image.config, *image.layers)}

    def __call__(self, request):
        if request.site == _AUTH:
            return Response(json.dumps({"token": _TOKEN}).encode())
        if request.site == _CDN:
            return Response(self._blobs[request.path[1:]])
        if request.header("authorization") != f"Bearer {_TOKEN}":
            return Response(status=401, headers={"WWW-Authenticate": _CHALLENGE})
        if request.method in ("GET", "HEAD") and (found := _OBJECT.fullmatch(request.path)):
            name, kind, version = found.groups()
            if kind == "blobs" and version in self._blobs:
                return Response(status=307, headers={"Location": f"https://{_CDN}/{version}"})
            if manifest := self._manifests.get(f"{name}:{version}") or self._manifests.get(version):
                headers = {
                    "Content-Type": json.loads(manifest)["mediaType"],
                    "Docker-Content-Digest": _digest(manifest),
                }
                return Response(manifest, headers=headers)
        return Response(status=404)
