"""What a service tells Prometheus about itself, and the gauges that are read only when asked for.

Counters and histograms are `prometheus_client`'s own, declared beside the code that moves them.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client import REGISTRY, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from caisson_lib.base.errors import CaissonError

log = logging.getLogger(__name__)

Collector = Callable[[], Awaitable[Iterable[Metric]]]

_COLLECT_SECONDS = 3
_LAG_PERIOD_SECONDS = 0.25

READY = Gauge("caisson_ready", "1 once the service has started, until it begins to stop.")
LOOP_LAG = Histogram(
    "caisson_loop_lag_seconds",
    "How late the event loop runs a timer.",
    buckets=(0.005, 0.025, 0.1, 0.25, 1, 5),
)
_collectors: list[Collector] = []


def gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"caisson_{name}", meaning, value)


def gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"caisson_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


@contextmanager
def reporting(collector: Collector) -> Iterator[None]:
    """While the block runs, each scrape calls this collector."""
    _collectors.append(collector)
    try:
        yield
    finally:
        _collectors.remove(collector)


async def measure_lag() -> None:
    due = time.monotonic() + _LAG_PERIOD_SECONDS
    await asyncio.sleep(_LAG_PERIOD_SECONDS)
    LOOP_LAG.observe(max(0, time.monotonic() - due))


async def _collect(collector: Collector) -> list[Metric] | None:
    try:
        async with asyncio.timeout(_COLLECT_SECONDS):
            return list(await collector())
    except (CaissonError, TimeoutError) as error:
        log.warning("cannot read gauges", extra={"error": str(error) or "timed out"})
    except Exception:
        log.exception("cannot read gauges")
    return None


@dataclass
class _Labelled:
    component: str
    families: list[Metric]

    def collect(self) -> Iterator[Metric]:
        for family in (*REGISTRY.collect(), *self.families):
            family.samples = [
                sample._replace(labels={**sample.labels, "component": self.component})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
            yield family


async def exposition(component: str, version: str) -> bytes:
    """A collector that fails leaves its gauges out, so that none is stale. The rest are served."""
    taken = await asyncio.gather(*map(_collect, _collectors))
    families = [
        *(family for each in taken for family in each or ()),
        gauge("census_ok", "0 if some gauges could not be read.", None not in taken),
        gauges("build_info", "Always 1.", "version", {version: 1}),
    ]
    return await asyncio.to_thread(generate_latest, _Labelled(component, families))
