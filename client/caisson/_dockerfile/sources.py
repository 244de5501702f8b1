"""What a build starts from: the recipe, and the uploads that it names."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from caisson._dockerfile.context import BuildContext
from caisson._dockerfile.translate import Translation, pack
from caisson._inputs.arguments import LocalPath
from caisson._transfer.links import refuse_marked
from caisson._transfer.pack import read_file
from caisson.errors import InvalidArgumentError
from caisson_proto.api.v1.build_pb2 import Recipe

Uploads = dict[str, Callable[[], Iterator[bytes]]]
_NAMES = ("Dockerfile", "dockerfile", "Containerfile", "e2b.Dockerfile")
_MAX_BYTES = 1 << 20


def read_sources(
    context: LocalPath | None,
    dockerfile: LocalPath | None,
    arguments: Mapping[str, str],
    image: str | None,
    archive: LocalPath | None,
    template: str | None,
) -> tuple[Recipe, Uploads]:
    """Blocks. An image, archive or template takes the place of a Dockerfile's FROM."""
    given = sum(bool(source) for source in (image, archive, template))
    if given > 1 or not (given or context or dockerfile):
        raise InvalidArgumentError(
            "Give a folder with a Dockerfile, or one of an image, an archive and a template."
        )
    recipe, uploads = Recipe(), Uploads()
    if context or dockerfile:
        path = Path(dockerfile) if dockerfile else _find(Path(context or ""))
        folder = BuildContext(Path(context) if context else path.parent)
        translation = Translation(_read(path), folder, arguments)
        recipe = translation.recipe
        uploads = {name: partial(pack, entries) for name, entries in translation.uploads.items()}
    elif arguments:
        raise InvalidArgumentError("Build arguments need a Dockerfile.")
    if image:
        recipe.image = image
    elif template:
        recipe.template = template
    elif archive:
        refuse_marked(Path(archive))
        with open(archive, "rb") as file:
            recipe.archive = hashlib.file_digest(file, "sha256").hexdigest()
        uploads[recipe.archive] = partial(read_file, Path(archive))
    return recipe, uploads


def _find(folder: Path) -> Path:
    for name in _NAMES:
        if (folder / name).is_file():
            return folder / name
    raise InvalidArgumentError(f"There is no Dockerfile in {folder}. Name its folder, or the file.")


def _read(path: Path) -> str:
    refuse_marked(path)
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise InvalidArgumentError(f"{path} is over 1 MiB. Move its long parts into files to COPY.")
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
