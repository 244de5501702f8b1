"""Hides the releases that are newer than a rule's date. Not yet in force."""

from caisson_netgw.proxy.interceptors.interface import Exchange, Interceptor


def interceptor_for(exchange: Exchange) -> Interceptor | None:
    return None
