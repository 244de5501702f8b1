"""A wrapper of runc, a separate program, by which containers trust the gateway.

It adds the root to a container's files before the container starts, and takes it out when the
container has ended, so that no image keeps it. A template opts in with a link to `PROGRAM`.
"""

import sys

from caisson_guest.model.paths import AGENT

PROGRAM = "/run/caisson/runc"
RUNC = "/usr/sbin/runc"
# If it is there: a JSON object with more variables for every container.
MORE_VARIABLES = "/run/caisson/container-env.json"
# The wrapper's own command, which runc calls as a hook.
ENDED = "caisson-ended"

_LIBRARIES = f"{AGENT}/usr/lib/x86_64-linux-gnu"
# Docker calls runc several times for each container, and most calls need no Python.
SCRIPT = f"""\
#!{AGENT}/usr/bin/busybox sh
for word; do
    case $word in create|run|exec|{ENDED})
        exec {_LIBRARIES}/ld-linux-x86-64.so.2 --library-path {_LIBRARIES} \\
            {AGENT}/usr/bin/python3.{sys.version_info.minor} -ISB -X utf8 \\
            -c 'from {__name__}.wrapper import main; main()' "$@"
    esac
done
exec {RUNC} "$@"
"""
