"""Keeps later copies from passing through a link that a guest chose.

A folder's copy has its links, wherever they lead. Were one to lead to `~/.ssh`, the next copy into
or out of that folder could be steered there. So such a link is marked, by its modification time,
which is the one thing that every system lets a link carry.
"""

import errno
import os
from pathlib import Path

CAN_MARK = os.utime in os.supports_follow_symlinks
_MARK_SECONDS = 400_000_000
_MAX_LINKS = 64


def mark(link: Path) -> None:
    os.utime(link, (_MARK_SECONDS, _MARK_SECONDS), follow_symlinks=False)
    if not _is_marked(link):
        raise OSError(errno.ENOTSUP, "a link that may lead outside the folder")


def refuse_marked(path: Path) -> None:
    """Raises if reaching the path would follow a marked link."""
    reached, followed = Path(), 0
    ahead = list(reversed(path.absolute().parts))
    while ahead:
        step = reached / ahead.pop()
        if not step.is_symlink():
            reached = step
        elif _is_marked(step):
            raise PermissionError(
                errno.EACCES,
                "This link came from a sandbox, and may lead anywhere. "
                "Remove it, or name the place that it leads to",
                str(step),
            )
        elif (followed := followed + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
        else:
            ahead += reversed(step.readlink().parts)


def _is_marked(link: Path) -> bool:
    return link.lstat().st_mtime == _MARK_SECONDS
