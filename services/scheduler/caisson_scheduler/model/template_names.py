"""`name:tag`, as users write it."""

from collections.abc import Iterable

from caisson_lib.base.errors import CaissonError, Reason
from caisson_scheduler.model.ids import is_name

DEFAULT_TAG = "default"
# Workers know a built template by this and its store object. No name can start with it.
BUILT = "@"


def split_tag(text: str) -> tuple[str, str | None]:
    name, colon, tag = text.strip().partition(":")
    return name, tag if colon else None


def checked(kind: str, text: str) -> str:
    if not is_name(text.strip()):
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"{text[:140]!r} cannot be a {kind}. Use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit.",
        )
    return text.strip()


def checked_tags(tags: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(checked("tag", tag) for tag in tags))


def name_and_tags(text: str, more: Iterable[str]) -> tuple[str, list[str]]:
    name, tag = split_tag(text)
    tags = checked_tags([*([] if tag is None else [tag]), *more])
    return checked("template's name", name), tags or [DEFAULT_TAG]
