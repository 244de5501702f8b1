"""The scheme by which a client came, for a URL that leads it back. No I/O."""

from starlette.requests import Request

from caisson_lib.settings.api import ApiSettings

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def client_scheme(request: Request, settings: ApiSettings) -> str:
    """A client that forges the header changes only its own URL, and never takes TLS out of it."""
    if settings.tls_cert:
        return "https"
    if forwarded := request.headers.get("x-forwarded-proto"):
        return "https" if forwarded.partition(",")[0].strip().lower() == "https" else "http"
    # A proxy that passes bytes adds no header, but the client has named its port and not ours.
    direct = request.url.port == settings.port or request.url.hostname in _LOOPBACK
    return "https" if settings.behind_tls_proxy and not direct else "http"
