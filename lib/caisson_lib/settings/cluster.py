"""The `[cluster]` table. Without it, an installation is one host."""

import re
from contextlib import suppress
from ipaddress import IPv4Address, ip_address
from pathlib import Path
from typing import Self

from pydantic import Field, IPvAnyAddress, field_validator, model_validator

from caisson_lib.settings.section import Section

_HOST = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}|\[[0-9A-Fa-f:.]{2,45}\]"
_ADDRESS = re.compile(rf"({_HOST})(?::([0-9]{{1,5}}))?")


def grpc_target(addresses: str, default_port: int) -> str:
    """Takes one host name, or IP addresses with commas between, each with or without a port."""
    schemes, found = set(), []
    for text in filter(None, map(str.strip, addresses.split(","))):
        match = _ADDRESS.fullmatch(text)
        if not match or not 0 < (port := int(match[2] or default_port)) <= 65535:
            raise ValueError("write HOST or HOST:PORT, with an IPv6 address in brackets")
        scheme = "dns:///"
        with suppress(ValueError):
            scheme = f"ipv{ip_address(match[1].strip('[]')).version}:"
        schemes.add(scheme)
        found.append(f"{match[1].lower()}:{port}")
    if len(schemes) != 1 or (len(found) > 1 and "dns:///" in schemes):
        raise ValueError("write one name that has every replica's address, or list IP addresses")
    return schemes.pop() + ",".join(found)


class ClusterSettings(Section):
    # Where the replicas are. See `grpc_target`.
    scheduler: str = ""
    vault: str = ""
    # A control service's folder from `caisson cluster init`.
    tls_dir: Path | None = None
    # Read by a worker that has no valid certificate.
    join_token_file: Path | None = None
    # For a host whose name a later one may get. The worker's is this and a random ending.
    worker_prefix: str = ""
    host: IPvAnyAddress = IPv4Address("0.0.0.0")
    scheduler_port: int = Field(default=8472, ge=1, le=65535)
    vault_port: int = Field(default=8473, ge=1, le=65535)
    worker_port: int = Field(default=8474, ge=1, le=65535)
    # Where others reach this worker. The default is the address that its heartbeats come from.
    advertise: str = ""
    # How long the certificates last that the vault gives workers.
    certificate_seconds: int = Field(default=24 * 3600, ge=10, le=30 * 24 * 3600)
    # Emulation is no supported security boundary, so a worker without KVM must be let in by name.
    allow_emulation: bool = False

    @property
    def enabled(self) -> bool:
        return bool(self.vault)

    def port(self, service: str) -> int:
        ports = {"scheduler": self.scheduler_port, "vault": self.vault_port}
        return ports.get(service, self.worker_port)

    def target(self, service: str) -> str:
        return grpc_target(getattr(self, service), self.port(service))

    @field_validator("scheduler", "vault", "advertise", mode="before")
    @classmethod
    def _take_list(cls, value: object) -> object:
        return ",".join(map(str, value)) if isinstance(value, list) else value

    @field_validator("scheduler", "vault", "advertise")
    @classmethod
    def _check_addresses(cls, addresses: str) -> str:
        if addresses:
            grpc_target(addresses, 1)
        return addresses

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        for key in ("scheduler", "vault", "tls_dir", "join_token_file", "worker_prefix"):
            if getattr(self, key) and not (self.scheduler and self.vault):
                raise ValueError(f"with cluster.{key}, set both scheduler and vault")
        if "," in self.advertise:
            raise ValueError("cluster.advertise takes one address")
        return self
