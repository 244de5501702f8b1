"""One HTTPS request, through its redirects. Credentials go only to the host that was asked.

A server's own words are never quoted: they could echo a login. Nor is a URL, which may be signed.
"""

import re
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from urllib.parse import urlencode

import httpcore
import httpx

from caisson_vmm.builds.oci.image_spec import MAX_DOCUMENT_BYTES
from caisson_vmm.builds.oci.retries import PullError

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_TIMEOUTS = {"timeout": {"connect": 30, "read": 120, "write": 120, "pool": None}}
_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,19})-")
_BROKEN = (httpcore.TimeoutException, httpcore.NetworkError, httpcore.ProtocolError, ssl.SSLError)


@dataclass(frozen=True)
class Reply:
    response: httpcore.Response
    host: str
    # Whether that is the host that was asked.
    direct: bool

    @property
    def status(self) -> int:
        return self.response.status

    def header(self, name: str) -> str:
        return httpx.Headers(self.response.headers, encoding="latin-1").get(name) or ""

    async def document(self) -> bytes:
        body = bytearray()
        async for chunk in self.response.aiter_stream():
            body += chunk
            if len(body) > MAX_DOCUMENT_BYTES:
                raise PullError(f"{self.host} sent a manifest or a token of over 4 MiB.")
        return bytes(body)


def body_start(status: int, content_range: str) -> int | None:
    """Where in the blob a body starts. A server is free to ignore Range."""
    if match := _CONTENT_RANGE.match(content_range):
        return int(match[1])
    return 0 if status == 200 else None


@asynccontextmanager
async def exchange(
    pool: httpcore.AsyncConnectionPool,
    method: str,
    address: str,
    *,
    authorization: str = "",
    headers: Mapping[str, str] | None = None,
    query: Mapping[str, str] | None = None,
    form: Mapping[str, str] | None = None,
) -> AsyncIterator[Reply]:
    """A failure to read the body, inside the block, becomes a PullError too."""
    host = "The registry"
    common = {"User-Agent": "caisson", **(headers or {})}
    if form:
        common["Content-Type"] = "application/x-www-form-urlencoded"
    try:
        url = first = httpx.URL(address).copy_merge_params(query or {})
        for _ in range(_MAX_REDIRECTS + 1):
            target = _target(url, host)
            host, direct = url.netloc.decode(), url.netloc == first.netloc
            if form and not direct:
                raise PullError(f"{first.host} redirects a login to another host, {host}.")
            sent = {"Host": host, **common}
            if authorization and direct:
                sent["Authorization"] = authorization
            async with pool.stream(
                method,
                target,
                headers=list(sent.items()),
                content=urlencode(form).encode() if form else None,
                extensions=_TIMEOUTS,
            ) as response:
                reply = Reply(response, host, direct)
                if reply.status not in _REDIRECTS:
                    yield reply
                    return
            url = url.join(reply.header("location"))
        raise PullError(f"{first.host} redirects more than {_MAX_REDIRECTS} times.")
    except (httpx.InvalidURL, UnicodeError):
        raise PullError(f"{host} is, or points to, a malformed address.") from None
    except httpcore.ConnectError as error:
        raise _unconnected(host, error) from None
    except _BROKEN as error:
        message = f"The connection to {host} failed ({type(error).__name__})."
        raise PullError(message, transient=True) from None


def _target(url: httpx.URL, named_by: str) -> httpcore.URL:
    if url.scheme != "https" or not url.host:
        raise PullError(f"{named_by} points to an address that is not HTTPS.")
    # httpx takes any number, and uvloop would wrap it round to another port.
    if url.port is not None and not 0 < url.port <= 65535:
        raise httpx.InvalidURL("the port is out of range")
    return httpcore.URL(scheme="https", host=url.raw_host, port=url.port, target=url.raw_path)


def _unconnected(host: str, error: httpcore.ConnectError) -> PullError:
    cause = next(iter(error.args), None)
    problem = f"Cannot connect to {host} with HTTPS: {str(error) or 'it hung up'}."
    if isinstance(cause, ssl.SSLError):
        return PullError(
            f"{problem} Check the image's name. An operator can add a root with `upstream_ca` "
            "under [netgw]."
        )
    return PullError(problem, transient=isinstance(cause, Exception))
