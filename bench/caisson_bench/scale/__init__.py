"""The real control plane, with simulated workers."""

from caisson_bench.scale.comparison import measure
from caisson_bench.scale.size import Size
from caisson_bench.scale.throughput import measure as measure_throughput

__all__ = ["Size", "measure", "measure_throughput"]
