"""Records responses, and replays them. Not yet in force."""

from caisson_netgw.proxy.interceptors.interface import Exchange, Interceptor


def interceptor_for(exchange: Exchange) -> Interceptor | None:
    return None
