"""All that one build pulls: from where, and with whose login."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from caisson_lib.rpc.vetted_https import Dialer, Resolve
from caisson_lib.settings import Settings
from caisson_proto.api.v1.build_pb2 import RegistryLogin
from caisson_vmm.builds.cache import BuildCache
from caisson_vmm.builds.confined.parser import Parser
from caisson_vmm.builds.confined.process import Confined
from caisson_vmm.builds.oci.blob_cache import BlobCache
from caisson_vmm.builds.oci.downloads import Downloads
from caisson_vmm.builds.oci.reference import (
    DOCKER_HUB,
    DOCKER_HUB_HOST,
    Reference,
    parse_reference,
    registry_named,
)
from caisson_vmm.builds.oci.registry import Registry
from caisson_vmm.builds.oci.remote_endpoint import RemoteEndpoint
from caisson_vmm.builds.oci.repository import Repository
from caisson_vmm.builds.scratch import Scratch
from caisson_vmm.model.errors import BuildError

log = logging.getLogger(__name__)

# A registry decides how often a pull is retried.
_MAX_LINES = 1000
# Each has a process.
MAX_REGISTRIES = 16


class Pulls:
    def __init__(
        self,
        settings: Settings,
        resolve: Resolve,
        cache: BlobCache,
        downloads: Downloads,
        logins: Iterable[RegistryLogin],
        say: Callable[[str], None],
    ) -> None:
        self._vmm = settings.vmm
        self._dialer = Dialer(settings.netgw, resolve)
        self._roots = str(settings.netgw.upstream_ca or "")
        self.parser = Parser(downloads.scratch.folder)
        # By the registry, and whether it is its mirror's. So none sees another host's login.
        self._processes: dict[tuple[str, bool], Confined] = {}
        self._cache = cache
        self._downloads = downloads
        self._logins = {
            registry_named(each.registry): each for each in logins if each.username or each.password
        }
        self._write = say
        self._lines = 0
        self._repositories: dict[str, Repository] = {}
        self._registries: dict[Reference, Registry] = {}

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        settings: Settings,
        resolve: Resolve,
        build_cache: BuildCache,
        scratch: Scratch,
        logins: Iterable[RegistryLogin],
        say: Callable[[str], None],
    ) -> AsyncIterator["Pulls"]:
        """Each login names its registry, and the last wins. `say` takes a line for the log."""
        async with AsyncExitStack() as stack:
            cache = await stack.enter_async_context(BlobCache.open(build_cache, scratch.folder))
            downloads = Downloads(scratch)
            pulls = cls(settings, resolve, cache, downloads, logins, say)
            stack.callback(pulls._end_processes)
            stack.push_async_callback(downloads.close)
            yield pulls

    def _end_processes(self) -> None:
        for process in (self.parser, *self._processes.values()):
            process.close()

    def registry(self, reference: Reference) -> Registry:
        # Whoever made it, no `..` in it may lead a mirror's login out of the mirror's path.
        reference = parse_reference(str(reference))
        name = f"{reference.registry}/{reference.repository}"
        if name not in self._repositories:
            self._repositories[name] = Repository(name, [*self._endpoints(reference)], self._say)
        if reference not in self._registries:
            self._registries[reference] = Registry(
                reference,
                self._repositories[name],
                self.parser,
                self._cache,
                self._downloads,
                self._say,
            )
        return self._registries[reference]

    def _endpoints(self, reference: Reference) -> Iterator[RemoteEndpoint]:
        """Neither is given the other's login."""
        registry, repository = reference.registry, reference.repository
        for name, mirror in self._vmm.registry_mirrors.items():
            if registry_named(name) == registry:
                host, _, path = f"{mirror}/{repository}".partition("/")
                process, login = self._process(registry, True), self._mirror_login(name)
                yield RemoteEndpoint(process, self._dialer, host, path, login, registry)
        host = DOCKER_HUB_HOST if registry == DOCKER_HUB else registry
        process, login = self._process(registry, False), self._logins.get(registry)
        yield RemoteEndpoint(process, self._dialer, host, repository, login)

    def _process(self, registry: str, of_mirror: bool) -> Confined:
        if len({registry, *(name for name, _ in self._processes)}) > MAX_REGISTRIES:
            raise BuildError(f"A build can pull from {MAX_REGISTRIES} registries. Use fewer.")
        process = Confined("registries", self._downloads.scratch.folder, [self._roots])
        return self._processes.setdefault((registry, of_mirror), process)

    def _mirror_login(self, registry: str) -> RegistryLogin | None:
        if not (secret := self._vmm.registry_mirror_logins.get(registry)):
            return None
        text = secret.get_secret_value()
        if text.startswith("/"):
            try:
                text = Path(text).read_text(errors="replace").strip()
            except OSError as error:
                extra = {"registry": registry, "error": error.strerror}
                log.error("cannot read a file in vmm.registry_mirror_logins", extra=extra)
                return None
        username, _, password = text.partition(":")
        return RegistryLogin(username=username, password=password)

    def _say(self, line: str) -> None:
        self._lines += 1
        if self._lines <= _MAX_LINES:
            self._write(line)
