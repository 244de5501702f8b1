"""What a build runs inside its sandbox, with the Python of the template `base`.

This package is copied there, so it imports only the standard library, the agent's `trust` and,
relatively, itself.
Everything in it works after a chroot into the new template's disk, so that each path and link
means there what it will mean in a sandbox.
"""

FAILED = 125
PREFIX = "caisson: "


class StepError(Exception):
    """Its message is for the user."""
