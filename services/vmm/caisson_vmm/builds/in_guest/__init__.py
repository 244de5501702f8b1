"""What a build runs inside its sandbox, with the Python of the built-in templates.

This package is copied there, so it imports only the standard library, the agent's `trust` and,
relatively, itself.
The package's own program runs a step, after a chroot into the new template's disk, so that each
path and link means there what it will mean in a sandbox. `buildkit` and `snapshot` run apart.
"""

# Where the build's drives are mounted: the new disk, BuildKit's state, and the disks that are read.
TEMPLATE, STATE = "/mnt/template", "/mnt/state"
SOURCES = ("/mnt/source0", "/mnt/source1")
FAILED = 125
PREFIX = "caisson: "


class StepError(Exception):
    """Its message is for the user."""
