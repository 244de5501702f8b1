"""Fills the tests' image cache, so that no test spends its time limit on a build."""

import asyncio

from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images import TEMPLATES, Images
from tests.support.e2b_clients.environments import install_all
from tests.support.installation import CACHE
from tests.support.size import size
from tests.support.testbed.tools import guest_tools

# The interpreter's template has the disk of `data`.
IN_USE = size(usual=["base", "docker"], full=sorted(TEMPLATES.keys() - {"code-interpreter-v1"}))


async def main():
    images = Images(CACHE, VmmSettings())
    # The first leaves in the cache what the others share. Each build keeps about one core busy.
    await images.build("base", print)
    waiting = iter(IN_USE)

    async def build_in_turn():
        for template in waiting:
            await images.build(template, print)

    await asyncio.gather(build_in_turn(), build_in_turn())


if __name__ == "__main__":
    asyncio.run(main())
    guest_tools()
    install_all()
