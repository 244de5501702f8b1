"""Firecracker's official releases, accepted only if both programs have the pinned checksums."""

import asyncio
import hashlib
import io
import os
import tarfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import httpx

from caisson_lib.base.files import write_atomically
from caisson_lib.model.platforms import FIRECRACKER_VERSIONS
from caisson_vmm.images.cache import locked
from caisson_vmm.images.downloads import Downloads
from caisson_vmm.images.programs import Progress
from caisson_vmm.model.errors import BuildError

PROGRAMS = ("firecracker", "jailer")
_MAX_BYTES = 128 << 20


@dataclass(frozen=True)
class Release:
    version: str
    url: str
    digests: Mapping[str, str]

    def folder(self, parent: Path) -> Path:
        return parent / f"firecracker-{self.version}"

    def member(self, program: str) -> str:
        return f"release-v{self.version}-x86_64/{program}-v{self.version}-x86_64"


def _official(version: str, **digests: str) -> Release:
    downloads = "https://github.com/firecracker-microvm/firecracker/releases/download"
    return Release(version, f"{downloads}/v{version}/firecracker-v{version}-x86_64.tgz", digests)


# None is ever removed: a snapshot is resumed by the version that wrote it.
RELEASES = {
    release.version: release
    for release in (
        _official(
            "1.12.1",
            firecracker="b99ea49b8d8b7bfa307d3845585d6a97f7642aa17a985749900370070d8ca930",
            jailer="86622337f91df329cca72bb21cd1324fb8b6fa47931601d65ee4b2c72ef2cae5",
        ),
        _official(
            "1.16.1",
            firecracker="2fd0171309af7e24cf8dafc8a6f921c1434c49b5f9349bb996b7ed0a4deb8aa7",
            jailer="1f3a0c1fe86212d0001819bfe0819071c01208b3ccc9398c3b3bc1b84cf21edd",
        ),
    )
}
# For new boots.
PINNED = RELEASES[FIRECRACKER_VERSIONS[-1]]


def _lacking(folder: Path) -> list[str]:
    return [name for name in PROGRAMS if not os.access(folder / name, os.X_OK)]


def configured(folder: Path) -> Path:
    if lacking := _lacking(folder):
        raise BuildError(
            f"{folder} has no executable {' or '.join(lacking)}. Put Firecracker "
            f"{PINNED.version}'s programs there under those names, or unset `firecracker_dir`."
        )
    return folder.absolute()


async def fetch(
    release: Release, parent: Path, progress: Progress, downloads: Downloads | None = None
) -> Path:
    folder = release.folder(parent)
    if _lacking(folder):
        async with locked(folder):
            if _lacking(folder):
                progress(f"Downloading Firecracker {release.version}")
                archive = await _download(release.url, folder, downloads or Downloads())
                await asyncio.to_thread(_install, release, archive, folder)
    return folder


def _alternative(folder: Path) -> str:
    return f"or put its two programs in {folder}, named firecracker and jailer."


async def _download(url: str, folder: Path, downloads: Downloads) -> bytes:
    content = bytearray()
    try:
        async with (
            downloads.client(url, timeout=60) as client,
            client.stream("GET", url) as response,
        ):
            if not response.is_success:
                raise httpx.HTTPError(f"status {response.status_code}")
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > _MAX_BYTES:
                    raise httpx.HTTPError("far larger than the release")
    except httpx.HTTPError as error:
        raise BuildError(
            f"{url} could not be downloaded ({str(error) or type(error).__name__}). "
            f"Check the network, {_alternative(folder)}"
        ) from None
    return bytes(content)


def _install(release: Release, archive: bytes, folder: Path) -> None:
    programs = {name: _read_member(archive, release.member(name)) for name in PROGRAMS}
    for name, content in programs.items():
        if hashlib.sha256(content).hexdigest() != release.digests[name]:
            raise BuildError(
                f"{release.url} holds no {name} with the pinned checksum, so it was not used. "
                f"Try again, {_alternative(folder)}"
            )
    for name, content in programs.items():
        write_atomically(folder / name, content)
        (folder / name).chmod(0o555)


def _read_member(archive: bytes, name: str) -> bytes:
    """Gives nothing for a member that is absent or damaged, which no checksum will match."""
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:gz") as tar:
            file = tar.extractfile(name)
            return file.read(_MAX_BYTES) if file else b""
    except (tarfile.TarError, KeyError, EOFError, OSError, zlib.error):
        return b""
