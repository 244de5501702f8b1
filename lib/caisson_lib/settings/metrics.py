"""The `[metrics]` table."""

from ipaddress import IPv4Address

from pydantic import Field

from caisson_lib.settings.api import ListenAddress
from caisson_lib.settings.section import Section

# In the order of their ports, so that one file suits services that share a host or a pod.
_SERVICES = ("api", "scheduler", "vault", "vmm", "netgw")


class MetricsSettings(Section):
    host: ListenAddress = IPv4Address("127.0.0.1")
    # The first of five. Zero serves no metrics.
    port: int = Field(default=0, ge=0, le=65536 - len(_SERVICES))

    def port_of(self, service: str) -> int:
        return self.port + _SERVICES.index(service)
