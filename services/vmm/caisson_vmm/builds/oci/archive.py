"""An OCI image in a tar file: an OCI layout, or what `docker save` wrote before Docker 25.

Nothing is extracted. Members are only read, by name.
"""

import asyncio
import hashlib
import io
import json
import posixpath
import tarfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import IO, Any, cast

from pydantic import BaseModel, Field, RootModel

from caisson_vmm.builds.oci import image_spec
from caisson_vmm.model.errors import BuildError

_MAX_MEMBERS = 10_000
_MAX_HEADER_BYTES = 16 << 20


class _Saved(BaseModel):
    config: str = Field(alias="Config")
    layers: list[str] = Field(alias="Layers", max_length=image_spec.MAX_LAYERS)


class _LimitedReader(io.BufferedReader):
    """tarfile reads an extended header whole, however large it claims to be."""

    allowance: float = _MAX_HEADER_BYTES

    def read(self, size: int | None = -1) -> bytes:
        self.allowance -= size if size and size > 0 else 0
        if self.allowance < 0 or size is None or size < 0:
            raise tarfile.ReadError("its headers are too large")
        return super().read(size)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise BuildError(f"The image is not a whole tar archive: {str(error)[:100]}.") from None


class OciArchive:
    def __init__(self, file: IO[bytes]) -> None:
        """Blocks."""
        self._files: dict[str, tarfile.TarInfo] = {}
        self._links: dict[str, str] = {}
        source = _LimitedReader(io.FileIO(file.fileno(), closefd=False))
        source.seek(0)
        with _explained():
            self._tar = tarfile.TarFile(fileobj=source)
            for count, member in enumerate(self._tar):
                if count == _MAX_MEMBERS:
                    raise tarfile.ReadError(f"it has over {_MAX_MEMBERS} entries")
                name = posixpath.normpath(member.name)
                if member.isreg() and not member.issparse():
                    self._files[name] = member
                elif member.issym():  # Docker stores a repeated layer as a link.
                    self._links[name] = posixpath.join(posixpath.dirname(name), member.linkname)
        source.allowance = float("inf")

    async def image(self) -> image_spec.OciImage:
        if "index.json" in self._files:
            return await image_spec.read_image(self, self._document("index.json"))
        return await image_spec.read_image(self, await asyncio.to_thread(self._manifest_of_saved))

    async def manifest(self, descriptor: image_spec.Descriptor) -> bytes:
        async with self.open(descriptor) as file:
            return file.read(image_spec.MAX_DOCUMENT_BYTES)

    async def offers(self, descriptor: image_spec.Descriptor) -> bool:
        """Raises unless the archive holds the blob."""
        async with self.open(descriptor):
            return True

    @asynccontextmanager
    async def open(self, descriptor: image_spec.Descriptor) -> AsyncIterator[IO[bytes]]:
        name = f"blobs/{descriptor.digest.replace(':', '/')}"
        with _explained(), self._open(name) as file:
            if self._member(name).size != descriptor.size:
                raise BuildError(f"The image is damaged: {descriptor.digest} has the wrong size.")
            await asyncio.to_thread(image_spec.check_digest, file, descriptor.digest)
            yield file

    def _manifest_of_saved(self) -> bytes:
        if "manifest.json" not in self._files:
            raise BuildError(
                "The archive holds no image. Make it with `docker save`, `podman save` or "
                "`skopeo copy ... oci-archive:FILE`, and not with `docker export`."
            )
        document = self._document("manifest.json")
        images = image_spec.parse(RootModel[list[_Saved]], document, "manifest.json").root
        if len(images) != 1:
            raise BuildError(f"The archive holds {len(images)} images. Save only one.")
        blobs = {name: self._describe(name) for name in {images[0].config, *images[0].layers}}
        layers = [blobs[name] for name in images[0].layers]
        return json.dumps({"config": blobs[images[0].config], "layers": layers}).encode()

    def _describe(self, name: str) -> dict[str, object]:
        with _explained(), self._open(name) as file:
            digest = hashlib.file_digest(cast(Any, file), "sha256").hexdigest()
        self._files[f"blobs/sha256/{digest}"] = self._member(name)
        return {"digest": f"sha256:{digest}", "size": self._member(name).size}

    def _document(self, name: str) -> bytes:
        with _explained(), self._open(name) as file:
            return file.read(image_spec.MAX_DOCUMENT_BYTES)

    def _member(self, name: str) -> tarfile.TarInfo:
        name = posixpath.normpath(self._links.get(name, name))
        if name not in self._files:
            raise BuildError(f"The image's archive lacks {name[:200]!r}.")
        return self._files[name]

    def _open(self, name: str) -> IO[bytes]:
        return cast(IO[bytes], self._tar.extractfile(self._member(name)))
