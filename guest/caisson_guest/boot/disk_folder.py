"""Makes the folder that a sandbox has on its writable disk itself, outside the overlay."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress


def prepare(folder: str, in_template: str) -> bool:
    """Says whether the folder exists. A new one starts with what the template has in its place."""
    if os.path.isdir(folder):
        return True
    # A link would lead out of the template, into the agent's disk.
    if os.path.realpath(in_template) == in_template and os.path.isdir(in_template):
        _copy(in_template, folder)
        return True
    # A disk that an earlier release filled must boot all the same.
    with suppress(OSError):
        os.mkdir(folder)
        os.chmod(folder, 0o1777)
    return os.path.isdir(folder)


def _copy(source: str, folder: str) -> None:
    partial = f"{folder}.partial"
    shutil.rmtree(partial, ignore_errors=True)
    # Named on its own, `xattr` makes it an error to lose one.
    argv = ["/usr/bin/cp", "--archive", "--preserve=xattr", source, partial]
    copied = subprocess.run(argv, stdin=subprocess.PIPE, capture_output=True, check=False)
    if copied.returncode:
        cause = copied.stderr.decode(errors="replace").partition("\n")[0].rpartition(": ")[2]
        sys.exit(f"The template's disk folder could not be copied: {cause}. Use a larger disk.")
    os.chmod(partial, 0o1777)
    os.sync()
    os.rename(partial, folder)
