"""Joins the recipes into the set of files that a VM starts from."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images import firecracker
from caisson_vmm.images.agent import agent_recipe, agent_sources, runtime_recipe
from caisson_vmm.images.cache import Cache, Image, Recipe
from caisson_vmm.images.debian import Debian
from caisson_vmm.images.downloads import Downloads
from caisson_vmm.images.initrd import initrd_recipe
from caisson_vmm.images.kernel import kernel_recipe, package_recipe
from caisson_vmm.images.programs import Progress
from caisson_vmm.images.templates import TEMPLATES, template_recipe
from caisson_vmm.model.errors import BuildError


@dataclass(frozen=True)
class ImageSet:
    kernel: Image
    initrd: Image
    agent: Image
    template: Image


class Images:
    def __init__(
        self, cache: Path, settings: VmmSettings, downloads: Downloads | None = None
    ) -> None:
        self._downloads = downloads
        self._cache = Cache(cache)
        self._debian = Debian(self._cache.root / "debian", settings, downloads)
        self._runtime = runtime_recipe(self._debian)
        self._firecracker_dir = settings.firecracker_dir

    async def build(self, template: str, progress: Progress) -> ImageSet:
        """Builds what the cache lacks. Other processes may do the same, or be killed doing it."""
        plan = self._plan(template)
        step = next(plan)
        while isinstance(step, Recipe):
            with self._explained(f"Building {step.title}"):
                image = await self._cache.obtain(step, progress)
            step = plan.send(image)
        return step

    def cached(self, template: str) -> ImageSet | None:
        """What `build` would give, if it has no work to do."""
        plan = self._plan(template)
        step = next(plan)
        while isinstance(step, Recipe):
            if not (image := self._cache.find(step)):
                return None
            step = plan.send(image)
        return step

    def configured_firecracker(self) -> Path | None:
        """The operator's own folder of `firecracker` and `jailer`, if there is one."""
        return firecracker.configured(self._firecracker_dir) if self._firecracker_dir else None

    async def firecracker(self, version: str, progress: Progress) -> Path:
        """A folder that holds a pinned version's `firecracker` and `jailer`."""
        release = firecracker.RELEASES[version]
        with self._explained(f"Getting Firecracker {version}"):
            return await firecracker.fetch(release, self._cache.root, progress, self._downloads)

    def _plan(self, template: str) -> Generator[Recipe | ImageSet, Image, None]:
        """Yields each recipe and is sent its result, on which later ones depend. Then the set."""
        if template not in TEMPLATES:
            raise CaissonError(
                Reason.TEMPLATE_NOT_FOUND,
                f"There is no template {template!r}. Use one of: {', '.join(TEMPLATES)}.",
            )
        package = yield package_recipe(self._debian)
        kernel = yield kernel_recipe(package)
        initrd = yield initrd_recipe(self._debian, package)
        disk = yield template_recipe(template, self._debian)
        runtime = yield self._runtime
        agent = yield agent_recipe(runtime, package, self._agent_sources)
        yield ImageSet(kernel, initrd, agent, disk)

    @cached_property
    def _agent_sources(self) -> dict[str, bytes]:
        # Read once, so that an upgrade under a running vmm does not give it a newer agent.
        return agent_sources()

    @contextmanager
    def _explained(self, step: str) -> Iterator[None]:
        try:
            yield
        except BuildError as error:
            raise BuildError(f"{step} failed. {error.message}") from None
        except OSError as error:
            raise BuildError(
                f"{step} failed: {error}. Check that {self._cache.root.parent} "
                "(`cache_dir` under [vmm]) is writable and has free space."
            ) from error
