"""What one reference names. The cache gives nothing that its repository would refuse the build."""

import asyncio
import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import IO

from caisson_vmm.builds.confined.parser import Parser
from caisson_vmm.builds.oci.blob_cache import BlobCache
from caisson_vmm.builds.oci.downloads import Downloads
from caisson_vmm.builds.oci.image_spec import MAX_DOCUMENT_BYTES, Descriptor, OciImage, read_image
from caisson_vmm.builds.oci.reference import DIGEST, Reference
from caisson_vmm.builds.oci.repository import Repository
from caisson_vmm.model.errors import BuildError


class Registry:
    def __init__(
        self,
        reference: Reference,
        repository: Repository,
        parser: Parser,
        cache: BlobCache,
        downloads: Downloads,
        say: Callable[[str], None],
    ) -> None:
        self.host = reference.registry
        self._reference = reference
        self._repository = repository
        self._parser = parser
        self._cache = cache
        self._downloads = downloads
        self._say = say
        self._resolving = asyncio.Lock()
        self._digest = ""

    async def digest(self) -> str:
        """Asks once, so a tag that moves cannot give one build two images.

        It asks by HEAD, which Docker Hub does not count as a pull.
        """
        async with self._resolving:
            if not self._digest:
                digest, document = await self._repository.resolve(self._reference)
                if document is not None:
                    await self._keep(digest, document)
                self._digest = digest
        return self._digest

    async def document(self, digest: str) -> bytes:
        """The exact bytes of any manifest or index of the repository."""
        if not re.fullmatch(DIGEST, digest):
            raise BuildError("That is not a digest. Write sha256: and 64 hexadecimal digits.")

        async def allowed() -> bool:
            return digest == self._digest or await self._repository.offers(f"manifests/{digest}")

        with tempfile.NamedTemporaryFile(dir=self._downloads.scratch.folder) as file:
            sizes = range(MAX_DOCUMENT_BYTES + 1)
            if await self._cache.read(self._reference.registry, digest, sizes, file, allowed):
                return file.read()
        document = await self._repository.manifest(digest)
        await self._keep(digest, document)
        return document

    async def image(self) -> OciImage:
        return await read_image(self, self._parser, await self.document(await self.digest()))

    async def manifest(self, descriptor: Descriptor) -> bytes:
        return await self.document(descriptor.digest)

    async def offers(self, descriptor: Descriptor) -> bool:
        """Whether this build could pull the blob."""
        return await self._repository.offers(f"blobs/{descriptor.digest}")

    def prefetch(self, descriptors: Iterable[Descriptor], keep: bool = True) -> None:
        for each in descriptors:
            self._downloads.start(self._key(each), each.size, partial(self._fill, each, keep))

    def open(
        self, descriptor: Descriptor, keep: bool = True
    ) -> AbstractAsyncContextManager[IO[bytes]]:
        """With `keep`, a blob that is downloaded goes into the cache."""
        fill = partial(self._fill, descriptor, keep)
        return self._downloads.open(self._key(descriptor), descriptor.size, fill)

    def _key(self, descriptor: Descriptor) -> tuple[Repository, str, int]:
        return self._repository, descriptor.digest, descriptor.size

    async def _fill(self, descriptor: Descriptor, keep: bool, file: IO[bytes]) -> None:
        registry, digest, size = self._reference.registry, descriptor.digest, descriptor.size
        allowed = partial(self.offers, descriptor)
        if not await self._cache.read(registry, digest, range(size, size + 1), file, allowed):
            await self._repository.download(descriptor, file, self._downloads.scratch)
            if keep:
                self._cache.keep(registry, digest, file)
        elif descriptor.is_layer:
            self._say(f"{descriptor.title} was pulled before")

    async def _keep(self, digest: str, document: bytes) -> None:
        with tempfile.NamedTemporaryFile(dir=self._downloads.scratch.folder) as file:
            await self._downloads.scratch.append(file, document)
            self._cache.keep(self._reference.registry, digest, file)
