"""Pulls from a registry, by the OCI distribution specification and Docker's token scheme.

A registry's own words are never quoted: they could echo the login.
"""

import asyncio
import base64
import hashlib
import io
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import IO
from urllib.request import parse_http_list, parse_keqv_list

import httpcore
import httpx
from pydantic import BaseModel, Field

from caisson_proto.api.v1.build_pb2 import RegistryLogin
from caisson_vmm.builds.oci import image_spec
from caisson_vmm.builds.oci.downloads import Downloads
from caisson_vmm.builds.oci.reference import DIGEST, DOCKER_HUB, DOCKER_HUB_HOST, Reference
from caisson_vmm.model.errors import BuildError

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_TIMEOUTS = {"timeout": {"connect": 30, "read": 120, "write": 120, "pool": 120}}
_HEADER_TEXT = r"^[!-~]*$"


class _Token(BaseModel):
    token: str = Field("", pattern=_HEADER_TEXT)
    access_token: str = Field("", pattern=_HEADER_TEXT)


def parse_challenge(header: str) -> tuple[str, dict[str, str]]:
    """The scheme and parameters of a WWW-Authenticate header, with names in lower case."""
    scheme, _, rest = header.strip().partition(" ")
    pairs = parse_keqv_list([item for item in parse_http_list(rest) if re.match("[^=]+=.", item)])
    return scheme.lower(), {name.lower(): value for name, value in pairs.items()}


class Registry:
    def __init__(
        self,
        pool: httpcore.AsyncConnectionPool,
        reference: Reference,
        login: RegistryLogin,
        mirrors: Mapping[str, str],
        downloads: Downloads,
    ) -> None:
        self._pool = pool
        self._reference = reference
        self._downloads = downloads
        self._basic = ""
        host = reference.registry
        if login.username or login.password:
            pair = f"{login.username}:{login.password}".encode()
            self._basic = f"Basic {base64.b64encode(pair).decode()}"
        else:  # A login is for its own registry alone.
            host = mirrors.get(host, host)
        self._host = DOCKER_HUB_HOST if host == DOCKER_HUB else host
        self._authorization = ""

    async def digest(self) -> str:
        """Of what the reference names now. Docker Hub does not count a HEAD as a pull."""
        version = self._reference.version
        async with self._fetch(f"manifests/{version}", "HEAD") as response:
            named = _header(response, "docker-content-digest")
        if self._reference.pinned:
            return version
        if re.fullmatch(DIGEST, named):
            return named
        async with self._fetch(f"manifests/{version}") as response:
            return f"sha256:{hashlib.sha256(await _document(response)).hexdigest()}"

    async def document(self, digest: str) -> bytes:
        """The exact bytes of any manifest or index of the repository."""
        if not re.fullmatch(DIGEST, digest):
            raise BuildError("That is not a digest. Write sha256: and 64 hexadecimal digits.")
        async with self._fetch(f"manifests/{digest}") as response:
            document = await _document(response)
        image_spec.check_digest(io.BytesIO(document), digest)
        return document

    async def image(self) -> image_spec.OciImage:
        return await image_spec.read_image(self, await self.document(await self.digest()))

    async def manifest(self, descriptor: image_spec.Descriptor) -> bytes:
        return await self.document(descriptor.digest)

    def prefetch(self, descriptors: Iterable[image_spec.Descriptor]) -> None:
        for each in descriptors:
            self._downloads.start((self, each.digest), each.size, partial(self._fill, each))

    def open(self, descriptor: image_spec.Descriptor) -> AbstractAsyncContextManager[IO[bytes]]:
        fill = partial(self._fill, descriptor)
        return self._downloads.open((self, descriptor.digest), descriptor.size, fill)

    async def _fill(self, descriptor: image_spec.Descriptor, file: IO[bytes]) -> None:
        async with self._fetch(f"blobs/{descriptor.digest}") as response:
            async for chunk in _bounded(response, descriptor.size):
                await self._downloads.scratch.append(file, chunk)
        await asyncio.to_thread(image_spec.check_digest, file, descriptor.digest)

    @asynccontextmanager
    async def _fetch(self, path: str, method: str = "GET") -> AsyncIterator[httpcore.Response]:
        url = f"https://{self._host}/v2/{self._reference.repository}/{path}"
        # A token can run out during a long pull, so any request may need a new one.
        for last in (False, True):
            async with self._get(url, self._authorization, method=method) as (response, direct):
                if response.status == 200:
                    yield response
                    return
                if last or response.status != 401 or not direct:
                    raise self._refusal(response.status)
            await self._answer(_header(response, "www-authenticate"))

    async def _answer(self, challenge: str) -> None:
        scheme, parameters = parse_challenge(challenge)
        if scheme != "bearer":
            self._authorization = self._basic
            return
        query = {"scope": f"repository:{self._reference.repository}:pull"}
        query |= {"service": parameters["service"]} if "service" in parameters else {}
        async with self._get(parameters.get("realm", ""), self._basic, query) as (response, _):
            if response.status != 200:
                raise self._refusal(response.status)
            granted = image_spec.parse(_Token, await _document(response), "The registry's token")
        self._authorization = f"Bearer {granted.token or granted.access_token}"

    @asynccontextmanager
    async def _get(
        self,
        address: str,
        authorization: str,
        query: Mapping[str, str] | None = None,
        method: str = "GET",
    ) -> AsyncIterator[tuple[httpcore.Response, bool]]:
        """Follows redirects. Also says whether the answer is from the host that was asked."""
        try:
            url = first = httpx.URL(address).copy_merge_params(query or {})
            for _ in range(_MAX_REDIRECTS + 1):
                if url.scheme != "https" or not url.host:
                    raise BuildError(f"{self._host} points to an address that is not HTTPS.")
                # httpx takes any number, and uvloop would wrap it round to another port.
                if url.port is not None and not 0 < url.port <= 65535:
                    raise httpx.InvalidURL("the port is out of range")
                direct = url.netloc == first.netloc
                headers = {
                    "Host": url.netloc.decode(),
                    "Accept": ", ".join([*image_spec.MANIFEST_TYPES, "*/*;q=0.1"]),
                    "User-Agent": "caisson",
                    **({"Authorization": authorization} if authorization and direct else {}),
                }
                target = httpcore.URL(
                    scheme="https", host=url.raw_host, port=url.port, target=url.raw_path
                )
                async with self._pool.stream(
                    method, target, headers=list(headers.items()), extensions=_TIMEOUTS
                ) as response:
                    if response.status not in _REDIRECTS:
                        yield response, direct
                        return
                url = url.join(_header(response, "location"))
            raise BuildError(f"{self._host} redirects more than {_MAX_REDIRECTS} times.")
        except (httpx.InvalidURL, UnicodeError):
            raise BuildError(f"{self._host} is, or points to, a malformed address.") from None
        except httpcore.ProxyError as error:
            raise BuildError(f"Cannot reach {url.host}. {error}") from None
        except httpcore.ConnectError as error:
            raise BuildError(
                f"Cannot connect to {url.host} with HTTPS: {error}. Check the image's name. "
                "An operator can add a root with `upstream_ca` under [netgw]."
            ) from None
        except (httpcore.TimeoutException, httpcore.NetworkError, httpcore.ProtocolError) as error:
            raise BuildError(
                f"The connection to {url.host} failed ({type(error).__name__}). Try again."
            ) from None

    def _refusal(self, status: int) -> BuildError:
        if status in (401, 403):
            advice = "Check its name, and " + ("the login." if self._basic else "give a login.")
        elif status == 404:
            advice = "It has no such image. Check the name and the tag."
        elif status == 429:
            advice = "Its rate limit is spent. Give a login, use a mirror, or try again later."
        else:
            advice = "Try again later."
        return BuildError(f"{self._host} answered {status} for {self._reference}. {advice}")


def _header(response: httpcore.Response, name: str) -> str:
    return httpx.Headers(response.headers, encoding="latin-1").get(name) or ""


async def _bounded(response: httpcore.Response, limit: int) -> AsyncIterator[bytes]:
    left = limit
    async for chunk in response.aiter_stream():
        left -= len(chunk)
        if left < 0:
            raise BuildError(f"The registry sent more than the {limit} bytes that were due.")
        yield chunk


async def _document(response: httpcore.Response) -> bytes:
    return b"".join([chunk async for chunk in _bounded(response, image_spec.MAX_DOCUMENT_BYTES)])
