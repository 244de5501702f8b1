"""The gateway beside mitmproxy and a direct connection."""

from caisson_bench.gateway.comparison import measure

__all__ = ["measure"]
