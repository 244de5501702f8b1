"""PyPI and npm with dates. Each package has two old releases and a new one."""

import base64
import gzip
import hashlib
import io
import json
import tarfile
import zipfile
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

from tests.support.testbed.messages import Response

CUTOFF = "2020-03-01"
# 1.10.0 is the last to be shown, in the last second of that day.
RELEASES = {
    "1.9.0": "2020-01-01T00:00:00.000Z",
    "1.10.0": "2020-03-01T23:59:59.900Z",
    "2.0.0": "2020-03-02T00:00:00.000Z",
}
OLD, NEW = "1.10.0", "2.0.0"
SIMPLE_JSON = "application/vnd.pypi.simple.v1+json"
ABBREVIATED = "application/vnd.npm.install-v1+json"
PYPI, FILES, NPM = "pypi.org", "files.pythonhosted.org", "registry.npmjs.org"
YARN = "registry.yarnpkg.com"


def wheel_path(name, version):
    folder = hashlib.sha256(f"{name}{version}".encode()).hexdigest()
    filename = f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
    return f"/packages/{folder[:2]}/{folder[2:4]}/{folder[4:]}/{filename}"


def tarball_path(name, version):
    return f"/{name}/-/{name.rpartition('/')[2]}-{version}.tgz"


class Registries:
    def __init__(self):
        # By site and path: the bytes, or a function of the request that gives them and their type.
        self._served = {}
        self.add_project("dated-lib")
        for name in ("dated", "@acme/dated"):
            self.add_package(name)

    def add_project(self, name, releases=RELEASES):
        files = {v: self._add_wheel(name, v, time) for v, time in releases.items()}
        page = {"files": [*files.values()], "meta": {"api-version": "1.1"}, "name": name}
        page["versions"] = [*releases]
        links = "".join(f'<a href="{f["url"]}">{f["filename"]}</a>' for f in files.values())
        self._served[PYPI, f"/simple/{name}"] = lambda request: (
            (json.dumps(page), SIMPLE_JSON)
            if SIMPLE_JSON in request.header("accept") + request.query.get("format", "")
            else (links, "text/html")
        )
        listed = {
            version: [{"url": file["url"], "upload_time_iso_8601": file["upload-time"]}]
            for version, file in files.items()
        }
        for version in releases:
            release = {"info": {"name": name, "version": version}, "urls": listed[version]}
            self.add_json(PYPI, f"/pypi/{name}/{version}/json", release)
        self.add_json(PYPI, f"/pypi/{name}/json", release | {"releases": listed})

    def _add_wheel(self, name, version, time):
        module = name.replace("-", "_")
        info, metadata = f"{module}-{version}.dist-info", f"Name: {name}\nVersion: {version}\n"
        members = {
            f"{module}.py": f"print('release {version}')\n",
            f"{info}/METADATA": (metadata := f"Metadata-Version: 2.1\n{metadata}"),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": "",
        }
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for member, text in members.items():
                archive.writestr(member, text)
        path, wheel = wheel_path(name, version), buffer.getvalue()
        self._served[FILES, path] = wheel
        self._served[FILES, f"{path}.metadata"] = metadata.encode()
        return {
            "core-metadata": {"sha256": hashlib.sha256(metadata.encode()).hexdigest()},
            "filename": path.rpartition("/")[2],
            "hashes": {"sha256": hashlib.sha256(wheel).hexdigest()},
            "requires-python": ">=3.8",
            "size": len(wheel),
            "upload-time": time,
            "url": f"https://{FILES}{path}",
            "yanked": False,
        }

    def add_package(self, name, releases=RELEASES):
        versions = {version: self._add_tarball(name, version) for version in releases}
        tags = {"latest": [*releases][-1], "next": [*releases][-1], "legacy": next(iter(releases))}
        short = {"name": name, "dist-tags": tags, "versions": versions}
        self._served[NPM, f"/{name}"] = lambda request: (
            (json.dumps(short), ABBREVIATED)
            if ABBREVIATED in request.header("accept")
            else (json.dumps(short | {"time": releases}), "application/json")
        )
        self.add_json(NPM, f"/-/package/{name}/dist-tags", tags)
        for word in (*versions, *tags):
            self.add_json(NPM, f"/{name}/{word}", versions[tags.get(word, word)])

    def _add_tarball(self, name, version):
        manifest = {"name": name, "version": version, "description": "Only in the full document"}
        members = {"package.json": json.dumps(manifest), "index.js": f"console.log('{version}')"}
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
            for path, text in members.items():
                member = tarfile.TarInfo(f"package/{path}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        path, tarball = tarball_path(name, version), buffer.getvalue()
        self._served[NPM, path] = tarball
        digest = base64.b64encode(hashlib.sha512(tarball).digest()).decode()
        return manifest | {
            "dist": {"tarball": f"https://{NPM}{path}", "integrity": f"sha512-{digest}"}
        }

    def add_json(self, site, path, document):
        text = document if isinstance(document, str) else json.dumps(document)
        self._served[site, path] = lambda _: (text, "application/json")

    def __call__(self, request):
        site, path = NPM if request.site == YARN else request.site, request.path
        if site == PYPI:
            path = path.lower().replace("_", "-")
        found = self._served.get((site, path))
        if found is None:
            return Response(b'{"error":"Not found"}', 404)
        if isinstance(found, bytes):
            if span := request.header("range").removeprefix("bytes="):
                first, last = (int(n or len(found) - 1) for n in span.split("-"))
                whole = f"bytes {first}-{min(last, len(found) - 1)}/{len(found)}"
                return Response(found[first : last + 1], 206, {"Content-Range": whole})
            return Response(found, headers={"Content-Type": "application/octet-stream"})
        text, kind = found(request)
        body, headers = text.encode(), {"Content-Type": kind, "ETag": '"whole"'}
        if request.header("if-none-match") == headers["ETag"]:
            return Response(status=304)
        if "gzip" in request.header("accept-encoding"):
            body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
        return Response(body, headers=headers)

    @contextmanager
    def serving(self, internet):
        with patch.dict(internet.sites, dict.fromkeys((PYPI, FILES, NPM, YARN), self)):
            yield self


registries = cache(Registries)
