"""Where a pull would connect, and addresses that it refuses before it does."""

import pytest

from caisson_lib.settings.netgw import NetgwSettings
from caisson_proto.api.v1.build_pb2 import RegistryLogin
from caisson_vmm.builds.oci.http_client import connection_pool
from caisson_vmm.builds.oci.reference import Reference
from caisson_vmm.builds.oci.registry import Registry
from caisson_vmm.builds.scratch import Scratch
from caisson_vmm.model.errors import BuildError


@pytest.mark.parametrize("port", [-1, 0, 65536, 99999])
async def test_a_port_out_of_range_is_a_malformed_address(port, tmp_path):
    async def resolve(host):
        raise AssertionError(f"{host} was looked up")

    reference = Reference(f"registry.test:{port}", "app", "latest")
    async with connection_pool(NetgwSettings(), resolve) as pool:
        registry = Registry(pool, reference, RegistryLogin(), {}, Scratch(tmp_path, 0, 0))
        with pytest.raises(BuildError, match="malformed address"):
            await registry.image()


@pytest.mark.parametrize(
    ("name", "password", "asked"),
    [
        ("docker.io", "", "mirror.test"),
        ("docker.io", "x", "registry-1.docker.io"),
        ("other.test", "", "other.test"),
    ],
)
async def test_a_mirror_stands_in_for_its_registry_and_is_never_given_a_login(
    name, password, asked, tmp_path
):
    looked_up = []

    async def resolve(host):
        looked_up.append(str(host))
        raise BuildError("No such host.")

    reference, login = Reference(name, "app", "latest"), RegistryLogin(password=password)
    async with connection_pool(NetgwSettings(), resolve) as pool:
        registry = Registry(
            pool, reference, login, {"docker.io": "mirror.test"}, Scratch(tmp_path, 0, 0)
        )
        with pytest.raises(BuildError, match="No such host"):
            await registry.image()
    assert looked_up == [asked]
