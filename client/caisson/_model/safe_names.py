"""Decides which of a hostile archive's names and links are safe locally. No I/O."""

import re

from caisson.errors import GuestFaultError, LimitExceededError

MAX_DEPTH = 256
_MAX_PATH_CHARACTERS = 4096
# Separators, drives and streams, wildcards, what Windows trims from a name's end, and devices.
_SPECIAL_ON_WINDOWS = re.compile(
    r'[\\:<>"|?*\x00-\x1f]|[. ]\Z|\A(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|\Z)',
    re.IGNORECASE,
)


def parts_of(name: str) -> list[str]:
    """The components of a path that stays below the root. An honest guest sends no other."""
    parts = _components(name)
    if name.startswith("/") or ".." in parts or "\0" in name:
        raise GuestFaultError(
            f"The sandbox sent the unsafe name {name[:200]!r}, so nothing was copied."
        )
    if len(parts) > MAX_DEPTH or len(name) > _MAX_PATH_CHARACTERS:
        raise LimitExceededError(
            f"A path in the folder is over {MAX_DEPTH} levels deep or {_MAX_PATH_CHARACTERS} "
            "characters long. Pack the folder with tar in the sandbox, and copy that."
        )
    return parts


def link_stays_inside(parts: list[str], target: str) -> bool:
    """Whether a symbolic link at `parts` leads only to somewhere below the root.

    `..` may come only first, where it climbs real folders. After a name, which may itself be a
    link, there is no telling where it leads.
    """
    steps = _components(target)
    climbs = steps.count("..")
    return (
        0 < len(target) <= _MAX_PATH_CHARACTERS
        and not target.startswith("/")
        and "\0" not in target
        and ".." not in steps[climbs:]
        and climbs < len(parts)
    )


def is_plain_on_windows(path: str) -> bool:
    return not any(part != ".." and _SPECIAL_ON_WINDOWS.search(part) for part in _components(path))


def _components(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]
