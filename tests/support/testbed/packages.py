"""pip, npm and apt repositories of tiny packages, at the names that those tools use by default."""

import base64
import gzip
import hashlib
import io
import json
import subprocess
import tarfile
import zipfile

from tests.support.testbed.messages import Response

APT_SOURCE = "deb [trusted=yes] http://deb.debian.org/testbed ./"


class Repositories:
    def __init__(self, folder):
        self._files = wheel_files("tinypip") | wheel_files("tinyuv") | _npm("tinynpm")
        self._files |= _apt(folder)
        self.sites = {url.partition("/")[0] for url in self._files}

    def publish(self, url, body):
        self._files[url.partition("//")[2]] = ("application/octet-stream", body)

    def __call__(self, request):
        if not (found := self._files.get(request.site + request.path)):
            return Response(status=404)
        kind, body = found
        if kind != "application/octet-stream" and "gzip" in request.header("accept-encoding"):
            return Response(
                gzip.compress(body), headers={"Content-Type": kind, "Content-Encoding": "gzip"}
            )
        return Response(body, headers={"Content-Type": kind})


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


def wheel_files(name, source=""):
    info = f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": source or f"print('{name} is installed')\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    wheel, filename = buffer.getvalue(), f"{name}-1.0-py3-none-any.whl"
    url = f"files.pythonhosted.org/packages/{filename}"
    page = f'<!doctype html><a href="https://{url}#sha256={_sha256(wheel)}">{filename}</a>'
    return {
        f"pypi.org/simple/{name}": ("text/html", page.encode()),
        url: ("application/octet-stream", wheel),
    }


def _npm(name):
    manifest = {"name": name, "version": "1.0.0"}
    files = {
        "package.json": json.dumps(manifest),
        "index.js": f"console.log('{name} is installed')",
    }
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(f"package/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    tarball, url = buffer.getvalue(), f"registry.npmjs.org/{name}/-/{name}-1.0.0.tgz"
    integrity = base64.b64encode(hashlib.sha512(tarball).digest()).decode()
    release = manifest | {"dist": {"tarball": f"https://{url}", "integrity": f"sha512-{integrity}"}}
    index = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
    return {
        f"registry.npmjs.org/{name}": ("application/json", json.dumps(index).encode()),
        url: ("application/octet-stream", tarball),
    }


def _apt(folder):
    control = (
        "Package: tinyapt\nVersion: 1.0+1\nArchitecture: all\n"
        "Maintainer: Test <test@apt.test>\nDescription: A test package\n"
    )
    tree = folder / "tinyapt"
    files = {"DEBIAN/control": control, "usr/bin/tinyapt": "#!/bin/sh\necho tinyapt is installed\n"}
    for path, text in files.items():
        (tree / path).parent.mkdir(parents=True)
        (tree / path).write_text(text)
    for path in tree.rglob("*"):
        path.chmod(0o755)
    subprocess.run(["dpkg-deb", "--build", "-Zgzip", tree], check=True, capture_output=True)
    # apt escapes the plus sign, as it does in most of Debian's own file names.
    deb, filename = tree.with_suffix(".deb").read_bytes(), "tinyapt_1.0+1_all.deb"
    index = f"{control}Filename: ./{filename}\nSize: {len(deb)}\nSHA256: {_sha256(deb)}\n".encode()
    release = (
        f"Date: Thu, 01 Jan 2015 00:00:00 UTC\nSHA256:\n {_sha256(index)} {len(index)} Packages\n"
    )
    served = {"Release": release.encode(), "Packages": index, filename: deb}
    return {
        f"deb.debian.org/testbed/{path}": ("application/octet-stream", data)
        for path, data in served.items()
    }
