"""The operator's HTTP proxy: where it is, its login, and what its answers mean. No I/O."""

import base64
from urllib.parse import unquote_to_bytes, urlsplit

# Squid gives a cause as the first word of this header, on every response of its own.
ERROR_HEADER = b"x-squid-error"
_CAUSES = {
    b"ERR_CONNECT_FAIL": "It could not connect to the host.",
    b"ERR_DNS_FAIL": "It could not resolve the name.",
    b"ERR_INVALID_RESP": "It could not read the host's response.",
    # Squid 5 also says this of a name that does not exist.
    b"ERR_READ_ERROR": "It could not resolve the name, or lost its connection to the host.",
    b"ERR_READ_TIMEOUT": "The host did not answer it in time.",
    b"ERR_TOO_BIG": "The request or its response is larger than it allows.",
    b"ERR_ZERO_SIZE_OBJECT": "The host closed its connection with no response.",
}


class UpstreamProxy:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.host = parts.hostname or ""
        self.port = parts.port or 80
        # The value of Proxy-Authorization, if there is a login.
        self.authorization = b""
        if parts.username is not None:
            login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self.authorization = b"Basic " + base64.b64encode(login)

    def explain(self, target: str, status: int, error: bytes = b"") -> str:
        """In words of our own, since a proxy's error page may quote the login."""
        if (code := error.strip().partition(b" ")[0]) in _CAUSES:
            cause = _CAUSES[code]
        elif status == 407 and self.authorization:
            cause = "It refused the login in netgw.upstream_proxy, which is sent as Basic."
        elif status == 407:
            cause = "It wants a login. An operator can put one in netgw.upstream_proxy."
        elif is_denial(status):
            cause = "Its own rules do not allow this. Ask its operator."
        else:
            cause = "It may be unable to resolve or reach the host."
        return f"The upstream proxy answered {status} for {target}. {cause}"


def is_denial(status: int) -> bool:
    """Whether a proxy's rules refused a request, so that another form of it might be allowed.

    Some proxies redirect to a page that says so.
    """
    return 300 <= status < 500 and status not in (407, 408, 429)
