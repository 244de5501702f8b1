"""The `[api]` table."""

import re
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import SplitResult, urlsplit

from pydantic import BeforeValidator, Field, IPvAnyAddress, field_validator, model_validator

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
    # PEM files. With them, both ports speak TLS and nothing else.
    tls_cert: Path | None = None
    tls_key: Path | None = None
    # The private authority that signed `tls_cert`, for this host's clients to trust.
    tls_ca: Path | None = None
    # Says that a proxy ends TLS, and that the network from it to the api is trusted.
    behind_tls_proxy: bool = False
    # A sandbox's port is at this URL with `PORT-ID.` before the host. The default is
    # `localhost` with the api's scheme and port.
    ingress_url: str = ""
    # Whether a sandbox from E2B's SDKs that does not choose has public ports, as it would on E2B.
    e2b_public_ports: bool = False
    # The template that `base` stands for in E2B's protocol. E2B's own has Node and a compiler.
    e2b_default_template: str = Field(default="dev", pattern=r"^\S+$")
    # How long a call from E2B's SDKs waits for room. They give up after 60 s, start included.
    e2b_wait_seconds: int = Field(default=40, ge=0, le=1200)
    # How old an answer of the vault or scheduler may be, and still serve while that one is away.
    stale_seconds: float = Field(default=120, ge=0, le=3600)

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert else "http"

    @property
    def ingress(self) -> SplitResult:
        return urlsplit(self.ingress_url or f"{self.scheme}://localhost:{self.port}")

    @property
    def exposure(self) -> str | None:
        """Why the api may not listen as it is told to, if it may not.

        It is no validator, since workers share the file, and `caisson down` must still read it.
        """
        if self.host.is_loopback or self.tls_cert or self.behind_tls_proxy:
            return None
        return (
            f"With api.host = {self.host}, API keys would cross the network in the clear. Set "
            "api.tls_cert and api.tls_key, or api.behind_tls_proxy = true if a proxy ends TLS."
        )

    @field_validator("ingress_url")
    @classmethod
    def _check_ingress_url(cls, url: str) -> str:
        url = url.strip().lower().removesuffix("/")
        if not _INGRESS_URL.fullmatch(url):
            raise ValueError("write a scheme and a domain, such as https://sandboxes.example.com")
        return url

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        for key in ("tls_cert", "tls_key", "tls_ca"):
            if getattr(self, key) and not (self.tls_cert and self.tls_key):
                raise ValueError(f"with api.{key}, set both tls_cert and tls_key")
        if self.tls_cert and self.ingress.scheme == "http":
            raise ValueError("with api.tls_cert, api.ingress_url must begin with https://")
        return self


def authority(host: IPv4Address | IPv6Address, port: int) -> str:
    return f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"
