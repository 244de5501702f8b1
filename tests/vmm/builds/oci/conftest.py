"""Two real registries behind one proxy, in namespaces that have only loopback."""

import itertools
import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from caisson_bench.harness.namespaces import new_namespace
from caisson_host.trial.certificates import Authority
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings
from caisson_proto.api.v1.build_pb2 import RegistryLogin
from caisson_vmm.builds.cache import BuildCache
from caisson_vmm.builds.oci import retries
from caisson_vmm.builds.oci.pulls import Pulls
from caisson_vmm.builds.oci.reference import parse_reference
from caisson_vmm.builds.scratch import Scratch
from tests.support.registry import server
from tests.support.registry.images import Image
from tests.support.registry.proxy import proxy
from tests.support.stored import local_store

# The first registry wants a token, and the second Basic authentication.
FIRST = (server.HOST, "registry-1.docker.io", "storage.test")
SECOND = ("mirror.test", "other.test")
_numbers = itertools.count()


@pytest.fixture(scope="module")
def servers(needs_root, needs_download, tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("authority"), "authority")
    with ExitStack() as stack:
        enter = stack.enter_context
        near, far = enter(new_namespace()), enter(new_namespace())
        routes = dict.fromkeys(FIRST, near) | dict.fromkeys(SECOND, far)
        yield SimpleNamespace(
            root=authority.root,
            namespace=near,
            first=enter(server.registry(near, authority, tokens=True)),
            second=enter(server.registry(far, authority)),
            proxy=enter(proxy(near, authority.issue([*routes]), routes)),
        )


class Worker:
    """With a store of its own, so its cache starts empty."""

    def __init__(self, servers, folder):
        self.first, self.second, self.proxy = servers.first, servers.second, servers.proxy
        self.objects = local_store(folder / "store")
        self.scratch = Scratch(folder / "scratch", 1 << 30, 0)
        self.scratch.folder.mkdir()
        self.vmm = {}
        self.netgw = {"upstream_ca": servers.root}
        self.lines = []

    def push(self, *layers, to="public/app"):
        """A layer is bytes, or a size. Gives the image, and its name under a new tag."""
        image = Image([os.urandom(each) if isinstance(each, int) else each for each in layers])
        name = f"{to}:{next(_numbers)}"
        self.first.push(name, image)
        return image, f"{server.HOST}/{name}"

    def pulls(self, logins=None, scope="team"):
        async def resolve(host, *, for_proxy=False):
            if host not in (*FIRST, *SECOND, "uncertified.test"):
                raise CaissonError(Reason.POLICY_REFUSED, f"{host} cannot be reached.")
            return ["127.0.0.1"]

        settings = Settings(home=Home(self.scratch.folder), vmm=self.vmm, netgw=self.netgw)
        given = [
            RegistryLogin(registry=registry, username=username, password=password)
            for registry, (username, password) in (logins or {}).items()
        ]
        cache = BuildCache(self.objects, scope)
        return Pulls.open(settings, resolve, cache, self.scratch, given, self.lines.append)

    async def pull(self, name, logins=None, scope="team"):
        """One build's pull. Gives the layers."""
        self.proxy.requests.clear()
        self.first.token_requests.clear()
        async with self.pulls(logins, scope) as pulls:
            registry, layers = pulls.registry(parse_reference(name)), []
            image = await registry.image()
            registry.prefetch(image.layers)
            for layer in image.layers:
                async with registry.open(layer) as file:
                    layers.append(file.read())
        return layers

    async def failure(self, name, logins=None, scope="team"):
        with pytest.raises(CaissonError) as raised:
            await self.pull(name, logins, scope)
        return raised.value.message


@pytest.fixture
def worker(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
    servers.proxy.meddle = lambda request: None
    servers.proxy.requests.clear()
    worker = Worker(servers, tmp_path)
    with servers.namespace.entered():
        yield worker
    assert list(worker.scratch.folder.iterdir()) == []
