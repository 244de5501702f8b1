"""Earlier releases, each installed once from this repository's history into the tests' cache."""

import fcntl
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from caisson_vmm.images.cache import LAYOUT
from tests.support.installation import CACHE

# Today's code must open what each of these stored.
RELEASES = {
    "0.1.0": "62a32b4407d865f7ae9bb9470ed23ae890682b50",
}
# The last commit that wrote version 1 of the store, with all that was added to it since 0.1.0.
LAST_PLAIN = "ae9c0e2aedb0e65d526ffcade184ba36809a49d4"
REPOSITORY = Path(__file__).parents[3]
_BUILD_IMAGES = """
import asyncio, pathlib, sys
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images import Images
asyncio.run(Images(pathlib.Path(sys.argv[1]), VmmSettings()).build("base", print))
"""


def source_archive(commit, repository=REPOSITORY):
    # Under sudo, the clone belongs to someone else.
    git = ["git", "-c", f"safe.directory={repository}", "-C", repository]
    archived = subprocess.run([*git, "archive", commit], capture_output=True)
    assert archived.returncode == 0, (
        f"This test installs commit {commit}, which this clone lacks. If the clone is shallow, "
        f"run `git fetch --unshallow`. git said: {archived.stderr.decode()}"
    )
    return archived.stdout


class Release:
    def __init__(self, commit):
        self._commit = commit
        self._folder = CACHE / "releases" / commit
        self.python = self._folder / ".venv/bin/python"
        self.caisson = self._folder / ".venv/bin/caisson"
        # Its own, since a build evicts older images, which might be today's.
        self.image_cache = self._folder / ".cache"

    def install(self):
        """With the dependencies that it locked, and the images of its `base` template."""
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with self._folder.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (done := self._folder / ".installed").exists():
                self._install_packages()
                self._borrow_images()
                build = [self.python, "-I", "-c", _BUILD_IMAGES, self.image_cache]
                subprocess.run(build, check=True)
                done.touch()
        return self

    def _install_packages(self):
        archive = source_archive(self._commit)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        subprocess.run(["tar", "-x"], input=archive, cwd=self._folder, check=True)
        sync = ["uv", "sync", "--quiet", "--frozen", "--no-dev", "--extra", "server"]
        env = os.environ | {"UV_PROJECT_ENVIRONMENT": str(self._folder / ".venv")}
        subprocess.run([*sync, "--python", sys.executable], cwd=self._folder, env=env, check=True)

    def _borrow_images(self):
        """Images never change, so hard links spare it each build whose recipe is still the same."""
        for name in ("agent-runtime", "initrd", "kernel", "kernel-package", "template-base"):
            (own := self.image_cache / LAYOUT / name).mkdir(parents=True)
            for link in (CACHE / LAYOUT / name).glob("*.recipe"):
                image = link.readlink()
                with suppress(FileExistsError):
                    (own / image).hardlink_to(link.parent / image)
                (own / link.name).symlink_to(image)
