"""An OCI image in a tar file: an OCI layout, or what `docker save` wrote before Docker 25.

Nothing is extracted. A confined process says where each member is, and it is read from there.
"""

import asyncio
import hashlib
import json
import posixpath
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO, Any, cast

from caisson_vmm.builds.confined.parser import Parser
from caisson_vmm.builds.confined.span import Span
from caisson_vmm.builds.oci import image_spec
from caisson_vmm.model.errors import BuildError


class OciArchive:
    def __init__(self, file: IO[bytes], files: dict[str, tuple[int, int]], parser: Parser) -> None:
        """`files` is from `list_tar`."""
        self._file = file
        self._files = files
        self._parser = parser

    async def image(self) -> image_spec.OciImage:
        is_layout = "index.json" in self._files
        document = self._document("index.json") if is_layout else await self._manifest_of_saved()
        return await image_spec.read_image(self, self._parser, document)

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
        with self._open(name) as file:
            if self._member(name)[1] != descriptor.size:
                raise BuildError(f"The image is damaged: {descriptor.digest} has the wrong size.")
            await asyncio.to_thread(image_spec.check_digest, file, descriptor.digest)
            yield file

    async def _manifest_of_saved(self) -> bytes:
        if "manifest.json" not in self._files:
            raise BuildError(
                "The archive holds no image. Make it with `docker save`, `podman save` or "
                "`skopeo copy ... oci-archive:FILE`, and not with `docker export`."
            )
        document = self._document("manifest.json")
        images = (await self._parser.parse(image_spec.SavedImages, document, "manifest.json")).root
        if len(images) != 1:
            raise BuildError(f"The archive holds {len(images)} images. Save only one.")
        names = {images[0].config, *images[0].layers}
        blobs = {name: await asyncio.to_thread(self._describe, name) for name in names}
        layers = [blobs[name] for name in images[0].layers]
        return json.dumps({"config": blobs[images[0].config], "layers": layers}).encode()

    def _describe(self, name: str) -> dict[str, object]:
        with self._open(name) as file:
            digest = hashlib.file_digest(cast(Any, file), "sha256").hexdigest()
        self._files[f"blobs/sha256/{digest}"] = self._member(name)
        return {"digest": f"sha256:{digest}", "size": self._member(name)[1]}

    def _document(self, name: str) -> bytes:
        with self._open(name) as file:
            return file.read(image_spec.MAX_DOCUMENT_BYTES)

    def _member(self, name: str) -> tuple[int, int]:
        if (name := posixpath.normpath(name)) not in self._files:
            raise BuildError(f"The image's archive lacks {name[:200]!r}.")
        return self._files[name]

    def _open(self, name: str) -> IO[bytes]:
        return cast(IO[bytes], Span(self._file.fileno(), *self._member(name)))
