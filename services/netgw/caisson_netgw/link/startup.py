"""All that a proxy is told of the installation."""

import json
from pathlib import Path
from typing import NamedTuple

from caisson_lib.settings import Settings
from caisson_lib.settings.netgw import NetgwSettings


class ProxySettings(NamedTuple):
    netgw: NetgwSettings
    log_level: str
    # Where it makes its empty root.
    scratch: Path

    @classmethod
    def of(cls, settings: Settings) -> "ProxySettings":
        return cls(settings.netgw, settings.log_level, settings.home.runtime)

    def encode(self) -> bytes:
        netgw = self.netgw.model_dump(mode="json")
        netgw["upstream_proxy"] = self.netgw.upstream_proxy.get_secret_value()
        return json.dumps([netgw, self.log_level, str(self.scratch)]).encode()

    @classmethod
    def decode(cls, data: bytes) -> "ProxySettings":
        netgw, log_level, scratch = json.loads(data)
        return cls(NetgwSettings.model_validate(netgw), log_level, Path(scratch))
