"""Plain HTTP through a proxy that allows no tunnel for it.

Here the proxy reads a guest's request, with the operator's login on it. So the request must name
nothing but the vetted host, and the guest must get no page of the proxy's: those quote requests.
"""

from caisson_lib.model.upstream_proxy import ERROR_HEADER
from caisson_lib.policy import Host
from caisson_netgw.policy.refusal import blocked, failed
from caisson_netgw.protocols.http import Field, HttpRequest, HttpResponse, field

# A proxy answers these itself: TRACE with the request, login included.
_METHODS_FOR_PROXY = (b"TRACE", b"TRACK", b"PURGE")
_FIELDS_FOR_PROXY = (b"forwarded", b"max-forwards", b"x-forwarded-for")


def end_to_end(fields: list[Field]) -> list[Field]:
    return [each for each in fields if not _is_for_proxy(each[0].replace(b"_", b"-"))]


def _is_for_proxy(name: bytes) -> bool:
    return name.startswith(b"proxy-") or name in _FIELDS_FOR_PROXY


def for_proxy(request: HttpRequest, host: Host, port: int, authorization: bytes) -> HttpRequest:
    """Takes a request in origin form, and leaves it untouched."""
    if request.method.upper() in _METHODS_FOR_PROXY:
        method = request.method.upper().decode()
        raise blocked(
            "upstream-proxy", f"{method} is refused, as the upstream proxy would act on it."
        )
    if b"upgrade" in request.values:
        raise failed(
            f"The upstream proxy allows no tunnel to {host}:{port}, which a WebSocket without TLS "
            "needs. Use wss://."
        )
    authority = (str(host) if port == 80 else f"{host}:{port}").encode()
    # Connection could name the login, to have it stripped or passed on.
    dropped = {b"host", b"connection", b"keep-alive"}
    fields = [each for each in end_to_end(request.fields) if each[0] not in dropped]
    # A body that the proxy left unread would be its next request.
    reuse = request.keeps_alive and not request.has_body
    fields.append(field(b"Connection", b"keep-alive" if reuse else b"close"))
    if authorization:
        fields.append(field(b"Proxy-Authorization", authorization))
    outgoing = request.with_fields([field(b"Host", authority), *fields])
    outgoing.target = b"http://" + authority + (b"" if request.target == b"*" else request.target)
    return outgoing


def is_from_proxy(response: HttpResponse) -> bool:
    return response.status == 407 or (response.status >= 300 and ERROR_HEADER in response.values)


def may_quote_request(response: HttpResponse) -> bool:
    """Not every proxy marks its error pages. An API's errors, in JSON, are taken for the host's."""
    kind = response.values.get(b"content-type", b"").partition(b";")[0].strip().lower()
    return response.status >= 400 and response.has_body and not kind.endswith((b"/json", b"+json"))
