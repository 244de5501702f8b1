"""Debian's archive, through the host's apt but with none of the host's apt state or settings.

apt checks the archive's signature against Debian's keyring, and each package against the archive.
"""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images.cache import locked
from caisson_vmm.images.downloads import Downloads
from caisson_vmm.images.programs import Progress, run
from caisson_vmm.model.errors import BuildError

SUITE = "trixie"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_INDEX_SECONDS = 600
_APT_OPTIONS = ('Acquire::Languages "none"', 'Acquire::Retries "3"')
_NO_DOCUMENTS = (
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/locale/*/*",
    "path-exclude=/usr/share/man/*/*",
)
# Downloads are shared by hard link, since apt allows only one writer in a folder.
_LINK_DOWNLOADS_IN = """
mkdir -p "$1/var/cache/apt/archives" "$1/var/lib/apt/lists"
find "$SHARED/archives" -maxdepth 1 -name '*.deb' -exec cp -lft "$1/var/cache/apt/archives" {} +
find "$SHARED/lists" -maxdepth 1 -name '*_*' -exec cp -pt "$1/var/lib/apt/lists" {} +
"""
_LINK_DOWNLOADS_OUT = """
find "$1/var/cache/apt/archives" -maxdepth 1 -name '*.deb' -exec cp -lft "$SHARED/archives" {} +
"""


class Debian:
    def __init__(
        self, folder: Path, settings: VmmSettings, downloads: Downloads | None = None
    ) -> None:
        self._proxies = (downloads or Downloads()).variables()
        self._folder = folder
        self._sources = [
            f"deb [signed-by={KEYRING}] {settings.debian_mirror} {SUITE} main",
            f"deb [signed-by={KEYRING}] {settings.debian_security_mirror} {SUITE}-security main",
        ]

    async def dependencies(self, package: str, progress: Progress) -> list[str]:
        lines: list[str] = []
        async with self._index(progress):
            await self._apt("apt-cache", "depends", package, on_line=lines.append)
        return [line.split()[1] for line in lines if line.startswith("Depends: ")]

    async def unpack(self, packages: Sequence[str], tree: Path, progress: Progress) -> None:
        """Extracts just these packages, without running their scripts."""
        downloads = tree.with_name(f"{tree.name}-packages")
        downloads.mkdir()
        async with self._index(progress):
            progress(f"Downloading {', '.join(packages)}")
            await self._apt("apt-get", "download", *packages, cwd=downloads)
        for package in sorted(downloads.iterdir()):
            await run("dpkg-deb", "--extract", package, tree)

    async def install(self, packages: Sequence[str], tree: Path, progress: Progress) -> None:
        """Makes a minimal Debian system with these packages and all that they need."""
        async with self._index(progress):
            pass
        await run(
            "mmdebstrap",
            *("--verbose", "--mode=root", "--variant=apt", "--format=directory"),
            "--architectures=amd64",
            f"--include={','.join(packages)}",
            *(f"--aptopt={option}" for option in _APT_OPTIONS),
            *(f"--dpkgopt={option}" for option in ("force-unsafe-io", *_NO_DOCUMENTS)),
            "--skip=essential/unlink",
            "--setup-hook=echo sandbox > /proc/sys/kernel/hostname",
            f"--setup-hook={_LINK_DOWNLOADS_IN}",
            f"--customize-hook={_LINK_DOWNLOADS_OUT}",
            *(SUITE, str(tree), *self._sources),
            env={"SHARED": str(self._folder), "TMPDIR": str(tree.parent), **self._proxies},
            on_line=_InstallProgress(progress),
        )

    @asynccontextmanager
    async def _index(self, progress: Progress) -> AsyncIterator[None]:
        if not KEYRING.exists():
            raise BuildError(
                f"{KEYRING} is missing. Install it with `apt-get install debian-archive-keyring`."
            )
        async with locked(self._folder):
            if not self._index_is_fresh():
                progress("Reading Debian's package index")
                await self._update()
            yield

    def _index_is_fresh(self) -> bool:
        stamp = self._folder / "updated"
        with suppress(FileNotFoundError):
            age = time.time() - stamp.stat().st_mtime
            return age < _INDEX_SECONDS and stamp.read_text().splitlines() == self._sources
        return False

    async def _update(self) -> None:
        folder = self._folder
        for name in ("lists/partial", "archives/partial", "etc/apt.conf.d", "etc/preferences.d"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / "updated").unlink(missing_ok=True)
        (folder / "status").touch()
        (folder / "etc/sources.list").write_text("\n".join(self._sources) + "\n")
        options = (
            *_APT_OPTIONS,
            f'Dir "{folder}"',
            f'Dir::Etc "{folder}/etc"',
            f'Dir::State "{folder}"',
            f'Dir::State::status "{folder}/status"',
            f'Dir::Cache "{folder}"',
            'Dir::Cache::srcpkgcache ""',
            'APT::Architecture "amd64"',
            'APT::Architectures "amd64"',
        )
        (folder / "apt.conf").write_text("".join(f"{option};\n" for option in options))
        try:
            await self._apt("apt-get", "update", "--error-on=any")
        except BuildError as error:
            raise BuildError(
                "Debian's package index could not be fetched and verified. Check the network, "
                "`debian_mirror` and `debian_security_mirror` under [vmm], and that "
                f"debian-archive-keyring is up to date. {error.message}"
            ) from None
        await self._apt("apt-get", "autoclean")
        (folder / "updated").write_text("\n".join(self._sources))

    async def _apt(
        self, *command: str, cwd: Path | None = None, on_line: Progress | None = None
    ) -> None:
        env = {"APT_CONFIG": str(self._folder / "apt.conf"), **self._proxies}
        await run(*command, cwd=cwd, env=env, on_line=on_line)


class _InstallProgress:
    """Boils what apt and dpkg print down to a line for every few packages."""

    _STEPS = (("Get:", "Downloaded"), ("Unpacking ", "Unpacked"), ("Setting up ", "Set up"))
    _EVERY = 25

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._counts = {verb: 0 for _, verb in self._STEPS}

    def __call__(self, line: str) -> None:
        for prefix, verb in self._STEPS:
            if line.startswith(prefix):
                self._counts[verb] += 1
                if self._counts[verb] % self._EVERY == 0:
                    self._progress(f"{verb} {self._counts[verb]} packages")
