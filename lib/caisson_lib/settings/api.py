"""The `[api]` table."""

from ipaddress import IPv4Address, IPv6Address

from pydantic import Field, IPvAnyAddress, field_validator

from caisson_lib.settings.section import Section


class ApiSettings(Section):
    host: IPvAnyAddress = IPv4Address("127.0.0.1")
    # Zero takes any free port.
    port: int = Field(default=8470, ge=0, le=65535)
    grpc_port: int = Field(default=8471, ge=0, le=65535)

    @field_validator("host", mode="before")
    @classmethod
    def _take_localhost(cls, host: object) -> object:
        return "127.0.0.1" if str(host).strip().lower() == "localhost" else host


def authority(host: IPv4Address | IPv6Address, port: int) -> str:
    return f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"
