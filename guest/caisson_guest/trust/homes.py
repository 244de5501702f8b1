"""The home folders in which someone may run a browser, or keep a JDK."""

import os
from contextlib import suppress

from caisson_guest.trust.tree import read

_FIRST_USER = 1000


def homes() -> list[str]:
    found = []
    with suppress(OSError):
        for line in os.fsdecode(read("/etc/passwd")).split("\n"):
            with suppress(OSError, ValueError):
                _, _, uid, _, _, home, _ = line.split(":")
                if _is_home(home, int(uid)):
                    found.append(home)
    return list(dict.fromkeys(found))


def _is_home(path: str, uid: int) -> bool:
    if not path.startswith("/") or not os.path.isdir(path) or os.stat(path).st_uid != uid:
        return False
    # A service's home is often its data folder, which initdb or `git clone` wants to find empty.
    usual = path == "/root" or path.startswith("/home/")
    return usual or (uid >= _FIRST_USER and bool(os.listdir(path)))
