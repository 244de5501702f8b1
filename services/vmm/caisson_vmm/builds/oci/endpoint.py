"""One repository at one host, a registry's own or a mirror's, with Docker's token scheme."""

import asyncio
import base64
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from urllib.request import parse_http_list, parse_keqv_list

import httpcore
from pydantic import BaseModel, Field

from caisson_proto.api.v1.build_pb2 import RegistryLogin
from caisson_vmm.builds.oci import image_spec
from caisson_vmm.builds.oci.exchange import Reply, exchange
from caisson_vmm.builds.oci.retries import PullError, is_transient, parse_retry_after

# As with Docker's credential helpers, the password of this user is an OAuth refresh token.
_IDENTITY_TOKEN = "<token>"
_ACCEPT = {"Accept": ", ".join([*image_spec.MANIFEST_TYPES, "*/*;q=0.1"])}
_HEADER_TEXT = r"^[!-~]*$"


class _Token(BaseModel):
    token: str = Field("", pattern=_HEADER_TEXT)
    access_token: str = Field("", pattern=_HEADER_TEXT)


def parse_challenge(header: str) -> tuple[str, dict[str, str]]:
    """The scheme and parameters of a WWW-Authenticate header, with names in lower case."""
    scheme, _, rest = header.strip().partition(" ")
    pairs = parse_keqv_list([item for item in parse_http_list(rest) if re.match("[^=]+=.", item)])
    return scheme.lower(), {name.lower(): value for name, value in pairs.items()}


class Endpoint:
    def __init__(
        self,
        pool: httpcore.AsyncConnectionPool,
        host: str,
        repository: str,
        login: RegistryLogin | None = None,
        mirror_of: str = "",
    ) -> None:
        self.host = host
        self._pool = pool
        self._repository = repository
        self._login = login
        self._mirror_of = mirror_of
        self._authorization = ""
        self._renewing = asyncio.Lock()

    @asynccontextmanager
    async def request(
        self, method: str, path: str, what: str, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[Reply]:
        """Gives a reply that succeeded. `what` is for errors."""
        # A token can run out during a long pull, so any request may need a new one.
        for last in (False, True):
            used = self._authorization
            async with exchange(
                self._pool,
                method,
                f"https://{self.host}/v2/{self._repository}/{path}",
                authorization=used,
                headers={**_ACCEPT, **(headers or {})},
                # As containerd tells a mirror that serves several registries.
                query={"ns": self._mirror_of} if self._mirror_of else None,
            ) as reply:
                if reply.status in (200, 206):
                    yield reply
                    return
            signed = not reply.direct and method == "GET" and path.startswith("blobs/")
            if signed and reply.status in (400, 401, 403):
                message = f"{reply.host} refused the link that {self.host} gave ({reply.status})."
                raise PullError(message, transient=True)  # It may have run out.
            if last or reply.status != 401 or not reply.direct:
                raise self._refusal(reply, what)
            async with self._renewing:
                if self._authorization == used:
                    self._authorization = await self._answer(reply.header("www-authenticate"), what)

    async def _answer(self, challenge: str, what: str) -> str:
        scheme, parameters = parse_challenge(challenge)
        login, basic = self._login, ""
        if login and login.username != _IDENTITY_TOKEN:
            basic = (
                "Basic " + base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
            )
        if scheme != "bearer":
            return basic
        realm = parameters.get("realm", "")
        asked = {"scope": f"repository:{self._repository}:pull"}
        asked |= {"service": parameters["service"]} if "service" in parameters else {}
        if login and not basic:
            grant = {"grant_type": "refresh_token", "refresh_token": login.password}
            form = {**asked, **grant, "client_id": "caisson"}
            request = exchange(self._pool, "POST", realm, form=form)
        else:
            request = exchange(self._pool, "GET", realm, authorization=basic, query=asked)
        async with request as reply:
            if reply.status != 200:
                raise self._refusal(reply, what)
            granted = image_spec.parse(_Token, await reply.document(), "The registry's token")
        return f"Bearer {granted.token or granted.access_token}"

    def _refusal(self, reply: Reply, what: str) -> PullError:
        status = reply.status
        wait = parse_retry_after(reply.header("retry-after"), datetime.now(UTC))
        message = f"{reply.host} answered {status} for {what}. {self._advice(status)}".strip()
        return PullError(message, transient=is_transient(status), status=status, wait=wait)

    def _advice(self, status: int) -> str:
        if self._mirror_of:
            refused = status in (401, 403)
            return "An operator can check `registry_mirror_logins` under [vmm]." if refused else ""
        if status in (400, 401, 403):
            return "Check its name, and " + ("the login." if self._login else "give a login.")
        if status == 404:
            return "It has no such image. Check the name and the tag."
        if status == 416:
            return "It is shorter than the manifest says. Push the image again."
        if status == 429:
            return "Its rate limit is spent. Give a login, use a mirror, or try again later."
        return ""
