"""Makes text that a guest may have written safe to show on a terminal."""

import logging
import sys


def printable(text: str, *, lines: bool = False) -> str:
    """Spells out control and formatting characters, as in `\\x1b`. `lines` keeps line feeds."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or (lines and char == "\n") else ascii(char)[1:-1]
        for char in text
    )


def show(line: object) -> None:
    """Where news of a slow call goes if its caller takes none."""
    if sys.stderr and sys.stderr.isatty():
        print(f"caisson: {line}", file=sys.stderr)
    else:
        logging.getLogger("caisson").info("%s", line)
