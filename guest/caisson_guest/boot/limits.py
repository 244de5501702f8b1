"""The resource limits of every process, whether it inherits them or PAM sets them anew."""

import os
import resource
from contextlib import suppress
from pathlib import Path

_OPEN_FILES = 65536, 524288
_PAM_FILE = Path("/etc/security/limits.d/00-caisson.conf")
# For pam_limits, `*` does not include root.
_PAM_TEXT = "".join(
    f"{who} soft nofile {_OPEN_FILES[0]}\n{who} hard nofile {_OPEN_FILES[1]}\n"
    f"{who} - nproc unlimited\n"
    for who in ("*", "root")
)


def apply() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    # A used disk may be full, and must boot all the same.
    with suppress(OSError):
        if not os.path.lexists(_PAM_FILE):
            _PAM_FILE.parent.mkdir(parents=True, exist_ok=True)
            _PAM_FILE.write_text(_PAM_TEXT)
