"""The refs that the gateway finds at the head of a push are those that git itself finds."""

import re
import subprocess
import tempfile
from functools import cache

from caisson_netgw.protocols import git
from caisson_netgw.protocols.git import FLUSH, PushParser, pkt_line
from caisson_netgw.protocols.syntax import BadMessage

_COMMAND = b"0" * 40 + b" " + b"1" * 40 + b" refs/heads/"
_CERTIFICATE = [
    *(b"push-cert\0report-status", b"certificate version 0.1\n", b"pusher a\n", b"\n"),
    _COMMAND + b"a\n",
    *(b"-----BEGIN PGP SIGNATURE-----\n", b"AAAA\n", b"-----END PGP SIGNATURE-----\n"),
    b"push-cert-end\n",
]
_PLAIN = [b"shallow " + b"2" * 40, _COMMAND + b"a\0 report-status atomic", _COMMAND + b"b/c\n"]
WORDS = [
    *map(pkt_line, _CERTIFICATE + _PLAIN),
    *(FLUSH, b"0001", b"0004", b"\0", b"\n", b" side-band-64k", b" push-options", b".lock", b"@{"),
]
# An input that starts with a bar is lines between bars, so that mutations need not keep lengths.
SEEDS = [
    FLUSH,
    *(b"".join(map(pkt_line, lines)) + FLUSH + b"PACK" for lines in (_PLAIN, _CERTIFICATE)),
    *(b"|" + b"|".join(lines) for lines in (_PLAIN, _CERTIFICATE)),
]
FOUND = []

_ENV = {"PATH": "/usr/bin:/bin", "GIT_CONFIG_NOSYSTEM": "1"}
_REPORTED = re.compile(rb"[0-9a-f]{4}(?:ok|ng) ([^ \n]+)")
_shapes = set()


@cache
def _repository():
    folder = tempfile.TemporaryDirectory(prefix="caisson-fuzz-")
    subprocess.run(["git", "init", "--quiet", "--bare", folder.name], env=_ENV, check=True)
    return folder


def refs_by_git(head):
    """Those in its report. With no pack after the head, it moves none of them."""
    command = ["git", "receive-pack", "--stateless-rpc", _repository().name]
    return _REPORTED.findall(
        subprocess.run(command, input=head, env=_ENV, capture_output=True).stdout
    )


def _read(data, step):
    parser = PushParser()
    try:
        for at in range(0, len(data), step):
            if push := parser.feed(data[at : at + step]):
                return push, parser.length
    except BadMessage:
        return "refused"
    return None


def check(data):
    if data.startswith(b"|"):
        data = b"".join(map(pkt_line, data[1:].split(b"|"))) + FLUSH
    result = _read(data, 1 << 20)
    assert result == _read(data, 1 + len(data) % 23)
    if result in (None, "refused"):
        return False
    push, length = result
    assert b"".join(git.rejection(push, ["no"] * len(push.commands))).endswith(FLUSH)
    # git takes a thousand times as long, so it is asked once for each pattern of punctuation.
    shape = re.sub(rb"[^\0\n :-]+| +", b"", data[:length])[:24]
    if b"report-status" in push.capabilities and shape not in _shapes:
        _shapes.add(shape)
        assert refs_by_git(data[:length]) in ([], [each.ref for each in push.commands])
    return True
