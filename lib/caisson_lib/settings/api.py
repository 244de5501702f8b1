"""The `[api]` table."""

import re
from ipaddress import IPv4Address, IPv6Address
from typing import Annotated
from urllib.parse import SplitResult, urlsplit

from pydantic import BeforeValidator, Field, IPvAnyAddress, field_validator

from caisson_lib.settings.section import Section

_INGRESS_URL = re.compile(r"(https?://([a-z0-9-]+\.)*[a-z][a-z0-9-]*(:[0-9]{1,5})?)?")


def _take_localhost(host: object) -> object:
    return "127.0.0.1" if str(host).strip().lower() == "localhost" else host


ListenAddress = Annotated[IPvAnyAddress, BeforeValidator(_take_localhost)]


class ApiSettings(Section):
    host: ListenAddress = IPv4Address("127.0.0.1")
    # Zero takes any free port.
    port: int = Field(default=8470, ge=0, le=65535)
    grpc_port: int = Field(default=8471, ge=0, le=65535)
    # A sandbox's port is at this URL with `PORT-ID.` before the host. The default is
    # `http://localhost` with the api's port.
    ingress_url: str = ""
    # Whether a sandbox from E2B's SDKs that does not choose has public ports, as it would on E2B.
    e2b_public_ports: bool = False

    @property
    def ingress(self) -> SplitResult:
        return urlsplit(self.ingress_url or f"http://localhost:{self.port}")

    @field_validator("ingress_url")
    @classmethod
    def _check_ingress_url(cls, url: str) -> str:
        url = url.strip().lower().removesuffix("/")
        if not _INGRESS_URL.fullmatch(url):
            raise ValueError("write a scheme and a domain, such as https://sandboxes.example.com")
        return url


def authority(host: IPv4Address | IPv6Address, port: int) -> str:
    return f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"
