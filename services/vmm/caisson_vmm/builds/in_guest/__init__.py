"""What a build runs inside its sandbox, with the Python of the built-in templates.

This package is copied there, so it imports only the standard library, the agent's `trust` and,
relatively, itself.
The package's own program runs a step, after a chroot into the new template's disk, so that each
path and link means there what it will mean in a sandbox. `buildkit` and `snapshot` run apart.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# Where the build's drives are mounted: the new disk, BuildKit's state, and the disks that are read.
TEMPLATE, STATE = "/mnt/template", "/mnt/state"
SOURCES = ("/mnt/source0", "/mnt/source1")
# Stands for the image that is on the new disk at the start. No template's name starts so.
BASE_IMAGE = "_base"
FAILED = 125
PREFIX = "caisson: "


class StepError(Exception):
    """Its message is for the user."""


@contextmanager
def exiting_on_error() -> Iterator[None]:
    """Ends the program in the way that tells the host the cause."""
    try:
        yield
    except (StepError, OSError) as error:
        print(f"\n{PREFIX}{error}", file=sys.stderr)
        sys.exit(FAILED)


def command_failure(status: int | str, last_lines: Sequence[str]) -> str:
    ending = " Its output ends with:" if last_lines else ""
    return "\n".join([f"The command ended with status {status}.{ending}", *last_lines])
