"""Holds git's requests to a rule's repositories and refs. Not yet in force."""

from caisson_netgw.proxy.interceptors.interface import Exchange, Interceptor


def interceptor_for(exchange: Exchange) -> Interceptor | None:
    return None
