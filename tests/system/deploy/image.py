"""Builds deploy/Dockerfile with buildah, and runs commands from the result as a runtime would."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from caisson_lib.base.home import Home
from caisson_lib.settings import parse_settings
from tests.support.kubernetes import container

ROOT = Path(__file__).parents[3]
# Mounts and processes of a build end with it.
_APART = ("unshare", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child")
_BUILD = """
buildah() {
    command buildah --root "$PWD/storage" --runroot "$PWD/run" --storage-driver overlay "$@"
}
buildah from --quiet --name base scratch
buildah add --quiet base base.tar /
buildah commit --quiet --rm base localhost/base
buildah build --isolation chroot --pull-never --build-arg BASE=localhost/base \
    --file "$1/deploy/Dockerfile" --tag localhost/caisson "$1"
buildah inspect --type image localhost/caisson >image.json
buildah from --quiet --pull-never --name result localhost/caisson
cp -a "$(buildah mount result)" root
"""


def _run(*command, **options):
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def make_base(folder):
    """Debian's minimal system, which reaches package archives as this machine does."""
    mirrors = parse_settings(Home(folder), "", os.environ).vmm
    suite = re.search(r"BASE=\S+:([a-z]+)-slim", (ROOT / "deploy/Dockerfile").read_text())[1]
    own = folder / "own"
    (own / "etc").mkdir(parents=True)
    (own / "usr/sbin").mkdir(parents=True)
    # As in Debian's own image, no package starts its daemon.
    (own / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
    (own / "usr/sbin/policy-rc.d").chmod(0o755)
    (own / "usr/local/share/ca-certificates").mkdir(parents=True)
    trusted = ssl.get_default_verify_paths().cafile
    shutil.copy(trusted, own / "usr/local/share/ca-certificates/machine.crt")
    index = re.findall(r"\.index-url='(.*)'", _run("pip3", "config", "list"))[-1:]
    (own / "etc/pip.conf").write_text("".join(f"[global]\nindex-url = {url}\n" for url in index))
    apt = _run("apt-config", "dump", "Acquire").splitlines()
    _run(
        *(*_APART, "mmdebstrap", "--mode=root", "--variant=minbase", "--dpkgopt=force-unsafe-io"),
        *(f"--aptopt={line}" for line in apt if re.search("(?i)::(proxy|check-)", line)),
        f'--customize-hook=cp -r {own}/. "$1"',
        *(suite, folder / "base.tar"),
        f"deb {mirrors.debian_mirror} {suite} main",
        f"deb {mirrors.debian_security_mirror} {suite}-security main",
        env=os.environ | {"TMPDIR": str(folder)},
    )


@dataclass(frozen=True)
class Image:
    folder: Path

    def build(self):
        assert shutil.which("buildah"), "Run `apt-get install buildah`."
        try:
            env = os.environ | {"TMPDIR": str(self.folder)}
            _run(*_APART, "sh", "-ec", _BUILD, "build", ROOT, cwd=self.folder, env=env)
        finally:
            shutil.rmtree(self.folder / "storage", ignore_errors=True)

    @property
    def root(self):
        return self.folder / "root"

    def volumes(self, name):
        """A container's writable folders, each filled from the image as a new volume is."""
        folders = {}
        for target in ("/var/lib/caisson", "/run/caisson", "/tmp"):
            folders[target] = self.folder / name / target.strip("/").replace("/", "-")
            if not folders[target].exists():
                folders[target].parent.mkdir(exist_ok=True)
                _run("cp", "-a", f"{self.root}{target}", folders[target])
        return folders

    def argv(self, *arguments, volumes=None, env=None, privileged=False, entrypoint=None):
        """Like `docker run --read-only --network host`, and `--privileged --user 0` if asked."""
        config = json.loads((self.folder / "image.json").read_text())["OCIv1"]["config"]
        uid, gid = (0, 0) if privileged else map(int, config["User"].split(":"))
        own = [each for each in self.root.iterdir() if each.is_dir() and each.name != "proc"]
        mounts = {f"/{each.name}": (each, True, "None") for each in own}
        (self.root / "etc/hosts").touch()
        mounts |= {path: (path, True, "None") for path in ("/etc/resolv.conf", "/etc/hosts")}
        writable = {path: path for path in ("/dev", *["/sys"] * privileged)} | (volumes or {})
        mounts |= {target: (source, False, "None") for target, source in writable.items()}
        (self.folder / "empty").mkdir(exist_ok=True)
        plan = {
            "root": self.folder / "empty",
            "mounts": mounts,
            "read_only": True,
            "no_new_privileges": not privileged,
            "uid": uid,
            "gid": gid,
            "groups": [],
            "command": [*(entrypoint or config["Entrypoint"]), *(arguments or config["Cmd"])],
            "env": dict(each.split("=", 1) for each in config["Env"]) | (env or {}),
        }
        return [*_APART, sys.executable, "-P", container.__file__, json.dumps(plan, default=str)]

    def run(self, *arguments, **options):
        return _run(*self.argv(*arguments, **options))
