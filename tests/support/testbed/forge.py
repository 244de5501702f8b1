"""GitHub and a plain git server, with git's own back end and no login. All else answers 200."""

import secrets
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

from tests.support.testbed.git import GitServer
from tests.support.testbed.messages import Response

SERVERS = ("github.com", "git.test")
_OTHERS = ("api.github.com", "codeload.github.com", "raw.githubusercontent.com", "ssh.github.com")
ZERO = "0" * 40
# A pack of no objects, for a push of a commit that the server has.
EMPTY_PACK = bytes.fromhex("5041434b0000000200000000029d08823bd8a8eab510ad6ac75c823cfd3ed31e")


def pkt(line):
    data = line.encode("latin-1")
    return b"%04x%s" % (len(data) + 4, data)


class Forge:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="caisson-forge-")
        self._server = GitServer(Path(self._folder.name))
        self.git = self._server.git

    def new_repository(self, *init_options, owner="acme"):
        name = f"{owner}/r{secrets.token_hex(4)}"
        self._server.publish(f"{name}.git", {"README": f"Inside {name}\n"}, *init_options)
        return name

    def refs(self, name):
        lines = self.git(f"{name}.git", "for-each-ref", "--format=%(refname) %(objectname)")
        return dict(map(str.split, lines.splitlines()))

    def __call__(self, request):
        endpoints = ("/info/refs", "/git-upload-pack", "/git-receive-pack")
        if request.site in SERVERS and request.path.endswith(endpoints):
            try:
                return self._server.backend(request)
            except subprocess.CalledProcessError:  # As for a push that was cut short.
                return Response(status=500)
        return Response(b"{}")

    @contextmanager
    def serving(self, internet):
        with patch.dict(internet.sites, dict.fromkeys((*SERVERS, *_OTHERS), self)):
            yield self


forge = cache(Forge)
