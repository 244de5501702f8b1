"""An OCI image, wherever its blobs come from. All that it says is hostile."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import IO, Protocol, TypeVar

from pydantic import BaseModel, Field, RootModel, ValidationError

from caisson_vmm.builds.oci.reference import DIGEST
from caisson_vmm.model.errors import BuildError
from caisson_vmm.model.image_config import Defaults

MAX_DOCUMENT_BYTES = 4 << 20
MAX_LAYERS = 256
MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_MAX_PLATFORMS = 256
_MAX_NESTING = 4
M = TypeVar("M", bound=BaseModel)


class OciPlatform(BaseModel):
    os: str = Field(default="linux", max_length=64)
    architecture: str = Field(default="amd64", max_length=64)

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(BaseModel):
    digest: str = Field(pattern=f"^(?:{DIGEST})$")
    size: int = Field(ge=0)
    platform: OciPlatform = OciPlatform()
    media_type: str = Field(default="", alias="mediaType", max_length=256)

    @property
    def is_layer(self) -> bool:
        return not self.media_type.endswith("+json")

    @property
    def title(self) -> str:
        """With as much of the digest as Docker shows."""
        return f"{'Layer' if self.is_layer else 'Configuration'} {self.digest[:19]}"


class OciManifest(BaseModel):
    """Or an index of manifests."""

    manifests: list[Descriptor] | None = Field(None, max_length=_MAX_PLATFORMS)
    config: Descriptor | None = None
    layers: list[Descriptor] | None = Field(None, max_length=MAX_LAYERS)


class OciConfig(OciPlatform):
    config: Defaults | None = None


class _WholeConfig(BaseModel):
    config: dict[str, object] | None = None


class _Saved(BaseModel):
    config: str = Field(alias="Config")
    layers: list[str] = Field(alias="Layers", max_length=MAX_LAYERS)


class SavedImages(RootModel[list[_Saved]]):
    """The manifest.json of `docker save`."""


@dataclass(frozen=True)
class OciImage:
    layers: Sequence[Descriptor]
    defaults: Defaults
    # All that `defaults` is read from, as JSON for BuildKit.
    config: str


class Blobs(Protocol):
    """Each method checks what it gives against the descriptor."""

    async def manifest(self, descriptor: Descriptor) -> bytes: ...

    def open(self, descriptor: Descriptor) -> AbstractAsyncContextManager[IO[bytes]]: ...


class Documents(Protocol):
    """Runs `parse` and `whole_config` in a confined process."""

    async def parse(self, model: type[M], document: bytes, what: str) -> M: ...

    async def config(self, document: bytes) -> str: ...


def whole_config(document: bytes) -> bytes:
    whole = parse(_WholeConfig, document, "The image's configuration")
    return json.dumps(whole.config or {}).encode()


def parse(model: type[M], document: bytes, what: str) -> M:
    """Never in the vmm itself."""
    try:
        return model.model_validate_json(document)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))[:80] or "its text"
        raise BuildError(f"{what} is malformed, at {place}: {first['msg']}.") from None


def has_digest(file: IO[bytes], digest: str) -> bool:
    """Blocks, and leaves the file at its start."""
    algorithm, _, expected = digest.partition(":")
    file.seek(0)
    hashed = hashlib.new(algorithm)
    while chunk := file.read(1 << 20):
        hashed.update(chunk)
    file.seek(0)
    return hashed.hexdigest() == expected


def check_digest(file: IO[bytes], digest: str) -> None:
    if not has_digest(file, digest):
        raise BuildError(f"The image is damaged: {digest} does not have the content that it names.")


async def read_image(blobs: Blobs, parser: Documents, document: bytes) -> OciImage:
    """Starts from a manifest or an index, and takes the image for linux/amd64."""
    manifest = await parser.parse(OciManifest, document, "The image's manifest")
    for _ in range(_MAX_NESTING):
        if not manifest.manifests:
            break
        document = await blobs.manifest(_small(_ours(manifest.manifests)))
        manifest = await parser.parse(OciManifest, document, "The image's manifest")
    if not manifest.config or not manifest.layers:
        raise BuildError("That is not an image with layers in the OCI or Docker v2 format.")
    async with blobs.open(_small(manifest.config)) as file:
        document = file.read(MAX_DOCUMENT_BYTES)
    config = await parser.parse(OciConfig, document, "The image's configuration")
    whole = await parser.config(document)
    if str(config) != str(OciPlatform()):
        raise _other_platforms([config])
    return OciImage(manifest.layers, config.config or Defaults.model_validate({}), whole)


def _ours(manifests: Sequence[Descriptor]) -> Descriptor:
    for descriptor in manifests:
        if descriptor.platform == OciPlatform():
            return descriptor
    raise _other_platforms([descriptor.platform for descriptor in manifests])


def _other_platforms(platforms: Sequence[OciPlatform]) -> BuildError:
    offered = ", ".join(sorted({ascii(str(platform)) for platform in platforms})[:8])
    return BuildError(f"The image is for {offered}. Use one that is built for {OciPlatform()}.")


def _small(descriptor: Descriptor) -> Descriptor:
    if descriptor.size > MAX_DOCUMENT_BYTES:
        raise BuildError("The image's manifest or configuration is over 4 MiB.")
    return descriptor
