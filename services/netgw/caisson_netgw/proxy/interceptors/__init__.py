"""Features that read, answer or change a request between the policy's check and the host."""

from collections.abc import Callable

from caisson_netgw.proxy.interceptors import (
    git,
    recordings,
    registry_login,
    release_dates,
    token_endpoint,
)
from caisson_netgw.proxy.interceptors.interface import Exchange, Interceptor

# The first is nearest to the guest. So rules apply to what is replayed as to what is fetched.
_CHOOSERS: tuple[Callable[[Exchange], Interceptor | None], ...] = (
    token_endpoint.interceptor_for,
    registry_login.interceptor_for,
    git.interceptor_for,
    release_dates.interceptor_for,
    recordings.interceptor_for,
)


def interceptors_for(exchange: Exchange) -> list[Interceptor]:
    return [chosen for choose in _CHOOSERS if (chosen := choose(exchange))]
