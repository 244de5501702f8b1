"""The head of a git push, and the report that refuses one. See gitprotocol-pack(5).

Only what git's own clients write is read. Servers differ on the rest, and a command that one of
them finds and this does not would move a ref unseen.
"""

import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from caisson_netgw.protocols.syntax import BadMessage

FLUSH = b"0000"
# Room for some 30,000 refs.
MAX_HEAD_BYTES = 4 * 1024 * 1024
_MAX_LINE = 65520
PKT_LENGTH = re.compile(rb"[0-9a-f]{4}")
_ID = rb"([0-9a-f]{40}|[0-9a-f]{64})"
_COMMAND = re.compile(rb"%s %s (refs/[^\x00-\x20\x7f~^:?*\[\\]{1,1024})" % (_ID, _ID))
# The rest of git-check-ref-format(1).
_BAD_REF = re.compile(rb"\.\.|//|/\.|@\{|\.lock(/|\Z)|[/.]\Z")
_SHALLOW = re.compile(rb"shallow %s\n?" % _ID)
_CAPABILITIES = re.compile(rb"[ -~]*")
_CERTIFICATE_HEADER = re.compile(
    rb"(certificate version|pusher|pushee|nonce|push-option) [^\0\n]*\n"
)
_SIGNATURE_START = re.compile(rb"-----BEGIN (PGP SIGNATURE|SIGNED MESSAGE|SSH SIGNATURE)-----\n")
# git takes the last line that starts a signature for the end of the commands.
_SIGNATURE_LINE = re.compile(rb"([A-Za-z0-9+/=]*|[A-Z][a-z]+: [^\0\n]*|-----END [A-Z ]+-----)\n")


class Command(NamedTuple):
    old: str
    new: str
    ref: bytes

    @property
    def deletes(self) -> bool:
        return not self.new.strip("0")


class Push(NamedTuple):
    """With no commands it is the probe that git sends ahead of a large push."""

    commands: list[Command]
    capabilities: frozenset[bytes]
    # Whether options for the server's hooks come with it, as from `git push -o`.
    has_options: bool


class _Part(Enum):
    START = auto()
    COMMANDS = auto()
    CERTIFICATE_HEADERS = auto()
    CERTIFICATE_COMMANDS = auto()
    SIGNATURE = auto()
    END = auto()


class PushParser:
    """Takes a request's body in pieces of any size, and raises `BadMessage`."""

    def __init__(self) -> None:
        # All that was fed, which may go past the head.
        self.received = bytearray()
        # Of the lines read so far.
        self.length = 0
        self._part = _Part.START
        self._commands: list[Command] = []
        self._capabilities: frozenset[bytes] = frozenset()
        self._signed_options = False

    def feed(self, data: bytes) -> Push | None:
        """Answers once the head is whole."""
        received = self.received
        received += data
        while len(prefix := received[self.length : self.length + 4]) == 4:
            if prefix == FLUSH:
                self.length += 4
                return self._finish()
            if not PKT_LENGTH.fullmatch(prefix) or not 4 < (size := int(prefix, 16)) <= _MAX_LINE:
                raise BadMessage("has something other than a pkt-line")
            if (end := self.length + size) > MAX_HEAD_BYTES:
                raise BadMessage(f"has more than {MAX_HEAD_BYTES >> 20} MiB of commands")
            if end > len(received):
                break
            self._read(bytes(received[self.length + 4 : end]))
            self.length = end
        return None

    def _finish(self) -> Push:
        if self._part not in (_Part.START, _Part.COMMANDS, _Part.END):
            raise BadMessage("ends inside its certificate")
        options = self._signed_options or any(b"push-options" in c for c in self._capabilities)
        return Push(self._commands, self._capabilities, options)

    def _read(self, line: bytes) -> None:
        match self._part:
            case _Part.START if _SHALLOW.fullmatch(line):
                pass
            case _Part.START:
                self._read_first(line)
            case _Part.COMMANDS:
                self._add(line.removesuffix(b"\n"))
            case _Part.CERTIFICATE_HEADERS if header := _CERTIFICATE_HEADER.fullmatch(line):
                self._signed_options |= header[1] == b"push-option"
            case _Part.CERTIFICATE_HEADERS if line == b"\n":
                self._part = _Part.CERTIFICATE_COMMANDS
            case _Part.CERTIFICATE_COMMANDS if self._commands and _SIGNATURE_START.fullmatch(line):
                self._part = _Part.SIGNATURE
            case _Part.CERTIFICATE_COMMANDS if line.endswith(b"\n"):
                self._add(line[:-1])
            case _Part.SIGNATURE if line == b"push-cert-end\n":
                self._part = _Part.END
            case _Part.SIGNATURE if _SIGNATURE_LINE.fullmatch(line):
                pass
            case _:
                raise BadMessage("has a malformed certificate")

    def _read_first(self, line: bytes) -> None:
        first, _, capabilities = line.removesuffix(b"\n").partition(b"\0")
        if not _CAPABILITIES.fullmatch(capabilities):
            raise BadMessage("has malformed capabilities")
        self._capabilities = frozenset(capabilities.split())
        if first == b"push-cert":
            self._part = _Part.CERTIFICATE_HEADERS
        else:
            self._part = _Part.COMMANDS
            self._add(first)

    def _add(self, line: bytes) -> None:
        match = _COMMAND.fullmatch(line)
        if not match or len(match[1]) != len(match[2]) or _BAD_REF.search(match[3]):
            raise BadMessage("has a malformed command")
        self._commands.append(Command(match[1].decode(), match[2].decode(), match[3]))


def pkt_line(data: bytes) -> bytes:
    return b"%04x%s" % (len(data) + 4, data)


def takes_report(push: Push) -> bool:
    return not push.capabilities.isdisjoint((b"report-status", b"report-status-v2"))


def rejection(push: Push, reasons: Iterable[str]) -> Iterable[bytes]:
    """The pieces of a response that rejects each command, for the reason that git then prints."""

    def framed(line: bytes) -> bytes:
        return pkt_line(b"\1" + line) if banded else line

    banded = b"side-band-64k" in push.capabilities
    yield framed(pkt_line(b"unpack ok\n"))
    for command, reason in zip(push.commands, reasons, strict=True):
        yield framed(pkt_line(b"ng %s %s\n" % (command.ref, reason.encode()[:2048])))
    yield framed(FLUSH) + FLUSH * banded
