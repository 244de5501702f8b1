"""Carries a command's variables through a login shell, whose /etc/profile sets some anew.

One variable holds the assignments that undo that, and the first script in /etc/profile.d runs
them. Later scripts, and the user's own, can still add to PATH.
"""

import os
import re
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from caisson_guest.system import accounts

_VARIABLE = "CAISSON_LOGIN"
_PROFILE = "/etc/profile"
_HOOK = Path("/etc/profile.d/00-caisson.sh")
_HOOK_TEXT = f"""\
# Puts back the sandbox's and the command's variables that /etc/profile has just set.
eval "${{{_VARIABLE}-}}"
""".encode()
_STOCK_PROFILE = Path("/etc/skel/.profile")
_DEFAULT_PROFILE = Path("/home", accounts.DEFAULT_USER, ".profile")
_ADDS_TO_PATH = b'if [ -d "$HOME/.local/bin" ]'


def install() -> None:
    """A used disk may be full, and must boot all the same."""
    with suppress(OSError):
        if os.path.isfile(_PROFILE) and not os.path.lexists(_HOOK):
            _HOOK.parent.mkdir(exist_ok=True)
            _HOOK.write_bytes(_HOOK_TEXT)
    # Debian's, which no one chose, would put ~/.local/bin before a PATH that someone did.
    with suppress(OSError):
        if _STOCK_PROFILE.is_file() and _DEFAULT_PROFILE.is_file():
            stock = _STOCK_PROFILE.read_bytes()
            if _ADDS_TO_PATH in stock and _DEFAULT_PROFILE.read_bytes() == stock:
                unless_set = _ADDS_TO_PATH + f' && [ -z "${{{_VARIABLE}-}}" ]'.encode()
                with _DEFAULT_PROFILE.open("r+b") as file:
                    file.write(stock.replace(_ADDS_TO_PATH, unless_set))


def variables_for(env: Mapping[str, str], given: Collection[str]) -> dict[str, str]:
    """What to add to `env`, so that a login shell keeps the variables that were `given`."""
    overridden = _overridden(accounts.file_version(_PROFILE)).intersection(given)
    if not overridden:
        return {}
    pairs = (f"{name}={shlex.quote(env[name])}" for name in sorted(overridden | {"PATH"}))
    return {_VARIABLE: f"export {' '.join(pairs)}"}


@lru_cache(maxsize=1)
def _overridden(_version: object) -> frozenset[str]:
    names = {"PATH"}
    with suppress(OSError):
        names.update(re.findall(r"\b([A-Za-z_]\w*)=", accounts.read_text(_PROFILE), re.ASCII))
    return frozenset(names)
