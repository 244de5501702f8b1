from contextlib import closing
from ipaddress import IPv4Address

from caisson_netgw.broker.name_cache import NameCache

ADDRESS = IPv4Address("198.18.0.1")


async def test_names_are_kept_again_once_the_folder_can_be_used(tmp_path):
    folder = tmp_path / "state"
    folder.touch()
    with closing(NameCache(folder)) as names:
        names.remember("acme", ADDRESS, "lost.test")
        assert await names.recall("acme", ADDRESS) is None
        folder.unlink()
        names.remember("acme", ADDRESS, "kept.test")
        assert await names.recall("acme", ADDRESS) == "kept.test"
