"""What is read from a process's log."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class LogEntry:
    pid: int
    title: str
    """The start of the command line, in the logs of a whole sandbox."""
    stream: Literal["stdout", "stderr", "skipped"]
    data: bytes
    skipped: int
    """How many bytes were cut from the log here. Such an entry has no data."""
    offset: int
    """Read from this offset to go on after the entry."""


@dataclass(frozen=True, kw_only=True)
class Log:
    """A process's output so far."""

    text: str
    """Both streams in the order that they came, with a line wherever the log was cut."""
    stdout: str
    stderr: str
    truncated: bool
    """Some output is missing, because the log was cut or it passed `max_output`."""
    offset: int
    """Read from this offset to get only what is newer."""
