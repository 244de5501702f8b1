import asyncio
from types import SimpleNamespace

from caisson_lib.policy import parse_host
from caisson_lib.settings.netgw import NetgwSettings
from caisson_netgw.policy.refusal import failed
from caisson_netgw.upstream.resolver import Resolver


async def test_a_name_is_vetted_again_as_soon_as_dns_answers_for_it(monkeypatch):
    host, known = parse_host("inside.test"), set()

    async def ask(name, kind):
        if name not in known:
            raise failed("SERVFAIL")
        return 60, [SimpleNamespace(address="10.0.0.1")]

    resolver = Resolver(NetgwSettings(), None)
    monkeypatch.setattr(resolver, "records", ask)
    assert await resolver.only_proxy_resolves(host)
    known.add(host.text)
    await resolver.only_proxy_resolves(host)
    await asyncio.sleep(0)
    assert not await resolver.only_proxy_resolves(host)
