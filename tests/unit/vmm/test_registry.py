"""Addresses that a pull refuses before it connects."""

import pytest

from caisson_lib.settings.netgw import NetgwSettings
from caisson_proto.api.v1.build_pb2 import RegistryLogin
from caisson_vmm.builds.outbound import connection_pool
from caisson_vmm.builds.references import Reference
from caisson_vmm.builds.registry import Registry
from caisson_vmm.builds.scratch import Scratch
from caisson_vmm.images.programs import BuildError


@pytest.mark.parametrize("port", [-1, 0, 65536, 99999])
async def test_a_port_out_of_range_is_a_malformed_address(port, tmp_path):
    async def resolve(host):
        raise AssertionError(f"{host} was looked up")

    reference = Reference(f"registry.test:{port}", "app", "latest")
    async with connection_pool(NetgwSettings(), resolve) as pool:
        registry = Registry(pool, reference, RegistryLogin(), {}, Scratch(tmp_path, 0, 0))
        with pytest.raises(BuildError, match="malformed address"):
            await registry.image()
