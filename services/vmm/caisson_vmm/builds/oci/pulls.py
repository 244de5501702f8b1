"""All that one build pulls, over one pool of connections."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

import httpcore

from caisson_lib.settings import Settings
from caisson_proto.api.v1.build_pb2 import RegistryLogin
from caisson_vmm.builds.oci.downloads import Downloads
from caisson_vmm.builds.oci.http_client import Resolve, connection_pool
from caisson_vmm.builds.oci.reference import Reference, registry_named
from caisson_vmm.builds.oci.registry import Registry
from caisson_vmm.builds.scratch import Scratch
from caisson_vmm.store.objects import Objects


class Pulls:
    def __init__(
        self,
        settings: Settings,
        pool: httpcore.AsyncConnectionPool,
        scratch: Scratch,
        logins: Iterable[RegistryLogin],
    ) -> None:
        self._mirrors = settings.vmm.registry_mirrors
        self._pool = pool
        self._logins = {registry_named(login.registry): login for login in logins}
        self._downloads = Downloads(scratch)
        self._registries: dict[Reference, Registry] = {}

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        settings: Settings,
        resolve: Resolve,
        objects: Objects,
        scratch: Scratch,
        scope: str,
        logins: Iterable[RegistryLogin],
        say: Callable[[str], None],
    ) -> AsyncIterator["Pulls"]:
        """Each login names its registry. `say` takes a line for the build's log."""
        async with connection_pool(settings.netgw, resolve) as pool:
            pulls = cls(settings, pool, scratch, logins)
            try:
                yield pulls
            finally:
                await pulls._downloads.close()

    def registry(self, reference: Reference) -> Registry:
        if reference not in self._registries:
            login = self._logins.get(reference.registry, RegistryLogin())
            self._registries[reference] = Registry(
                self._pool, reference, login, self._mirrors, self._downloads
            )
        return self._registries[reference]
