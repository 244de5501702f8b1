"""The real control plane, with simulated workers."""

from caisson_bench.scale.comparison import measure
from caisson_bench.scale.size import Size

__all__ = ["Size", "measure"]
