"""An `Endpoint` as the vmm has it: in a confined process, of whose answers it checks each."""

import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from pydantic import BaseModel, Field, NonNegativeInt

from caisson_lib.rpc.vetted_https import Dialer, NoTunnel
from caisson_proto.api.v1.build_pb2 import RegistryLogin
from caisson_vmm.builds.confined.channel import Message
from caisson_vmm.builds.confined.process import Confined, checked
from caisson_vmm.builds.oci.image_spec import MAX_DOCUMENT_BYTES
from caisson_vmm.builds.oci.reference import DIGEST
from caisson_vmm.builds.oci.retries import PullError, is_transient


class Head(BaseModel):
    # Where the redirects led.
    host: str = Field(pattern=r"^[!-~]{1,300}$")
    # That which the registry names, if any.
    digest: str = Field(pattern=f"^(?:{DIGEST})?$")
    # Where in the blob the body starts.
    start: NonNegativeInt | None


@dataclass(frozen=True)
class RemoteReply:
    head: Head
    body: AsyncIterator[Message]

    async def document(self) -> bytes:
        document = bytearray()
        async for piece in self.body:
            document += piece.data
            if len(document) > MAX_DOCUMENT_BYTES:
                raise PullError(f"{self.head.host} sent a manifest or a token of over 4 MiB.")
        return bytes(document)


@dataclass(frozen=True, eq=False)
class RemoteEndpoint:
    process: Confined
    dialer: Dialer
    host: str
    repository: str
    login: RegistryLogin | None = None
    mirror_of: str = ""

    @asynccontextmanager
    async def request(
        self, method: str, path: str, what: str, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[RemoteReply]:
        """Gives a reply that succeeded. `what` is for errors."""
        login = self.login and {"username": self.login.username, "password": self.login.password}
        fields = {"host": self.host, "repository": self.repository, "for": self.mirror_of}
        asked = {"method": method, "path": path, "what": what, "headers": headers, "login": login}
        call = self.process.call("request", Message(fields | asked), self._connect)
        async with aclosing(call) as answers:
            yield RemoteReply(checked(Head, (await anext(answers, Message())).fields), answers)

    async def _connect(self, host: str, port: int) -> socket.socket:
        name = host if port == 443 else f"{host}:{port}"
        try:
            return await self.dialer.connect(host, port)
        except NoTunnel as error:
            transient = not error.status or is_transient(error.status)
            raise PullError(f"Cannot reach {name}. {error}", transient=transient) from None
        except OSError as error:
            cause = error.strerror or "it did not answer in time"
            raise PullError(f"Cannot connect to {name}: {cause}.", transient=True) from None
