"""What a build starts from: the recipe, and the uploads that it names."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from caisson._dockerfile.context import Ignored, entries
from caisson._inputs.arguments import LocalPath
from caisson._transfer.links import refuse_marked
from caisson._transfer.pack import pack_entries, read_file
from caisson.errors import InvalidArgumentError
from caisson_proto.api.v1.build_pb2 import Dockerfile, Recipe

Content = Callable[[], Iterator[bytes]]
_NAMES = ("Dockerfile", "dockerfile", "Containerfile", "e2b.Dockerfile")
_MAX_BYTES = 1 << 20


def read_sources(
    context: LocalPath | None,
    dockerfile: LocalPath | None,
    archive: LocalPath | None,
    **named: str | None,
) -> tuple[Recipe, dict[str, Content]]:
    """Blocks. `named` has the recipe's other sources. One takes the place of the first FROM."""
    given = sum(map(bool, (archive, *named.values())))
    if given > 1 or not (given or context or dockerfile):
        raise InvalidArgumentError(
            "Give a folder with a Dockerfile, or one of an image, an archive, a template and a "
            "snapshot."
        )
    recipe, uploads = Recipe(), dict[str, Content]()

    def upload(content: Content) -> str:
        digest = hashlib.sha256()
        for chunk in content():
            digest.update(chunk)
        uploads[digest.hexdigest()] = content
        return digest.hexdigest()

    for field, name in named.items():
        if name:
            setattr(recipe, field, name)
    if archive:
        refuse_marked(Path(archive))
        recipe.archive = upload(partial(read_file, Path(archive)))
    if path := locate(context, dockerfile):
        recipe.dockerfile.content = read(path)
        folder = Path(context) if context else path.parent
        recipe.dockerfile.context = upload(_context(folder, path, recipe.dockerfile))
    return recipe, uploads


def locate(context: LocalPath | None, dockerfile: LocalPath | None) -> Path | None:
    if dockerfile or not context:
        return Path(dockerfile) if dockerfile else None
    for name in _NAMES:
        if (path := Path(context, name)).is_file():
            return path
    raise InvalidArgumentError(
        f"There is no Dockerfile in {context}. Name its folder, or the file."
    )


def read(path: Path) -> bytes:
    refuse_marked(path)
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise InvalidArgumentError(f"{path} is over 1 MiB. Make it shorter.")
    return content


def _context(folder: Path, path: Path, dockerfile: Dockerfile) -> Content:
    refuse_marked(folder)
    rules = b""
    if (own := path.with_name(f"{path.name}.dockerignore")).is_file():
        rules = dockerfile.ignore_rules = read(own)
    elif (shared := folder / ".dockerignore").is_file():
        rules = read(shared)
    ignored = Ignored(rules.decode(errors="surrogateescape"))

    def pack() -> Iterator[bytes]:
        try:
            # Without times, so that the same files always make the same upload.
            yield from pack_entries(entries(folder, ignored), with_times=False)
        except PermissionError as error:
            raise InvalidArgumentError(
                f"{error.filename} cannot be read, and a Dockerfile's whole folder is uploaded. "
                "Name it in .dockerignore."
            ) from None

    return pack
