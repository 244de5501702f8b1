# Generated from _async/progress.py by tools/sync_sdk.py. Do not edit.
"""Where news of a slow call goes if its caller takes none."""

import logging
import sys


def show(line: object) -> None:
    if sys.stderr and sys.stderr.isatty():
        print(f"caisson: {line}", file=sys.stderr)
    else:
        logging.getLogger("caisson").info("%s", line)
