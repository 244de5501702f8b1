"""Turns on what the settings ask of a service process: the export of traces, and metrics."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from importlib.metadata import version

from prometheus_client import Metric

from caisson_lib.base.tasks import Tasks
from caisson_lib.cluster.credentials import CredentialFolder
from caisson_lib.observability.metrics import exposition, gauge, measure_lag, reporting
from caisson_lib.observability.tracing import export_with
from caisson_lib.rpc.transport import worker_folder
from caisson_lib.service.metrics_server import serve_metrics
from caisson_lib.settings import Settings


@contextmanager
def exported_traces(service: str, settings: Settings) -> Iterator[None]:
    if not settings.otlp_endpoint:
        yield
        return
    from caisson_lib.observability.trace_export import Exporter  # Slow to import.

    attributes = {"service.name": f"caisson-{service}", "service.version": version("caisson")}
    exporter = Exporter(settings.otlp_endpoint, settings.trace_sample_ratio, attributes)
    with closing(exporter):
        export_with(exporter)
        try:
            yield
        finally:
            export_with(None)


@asynccontextmanager
async def served_metrics(service: str, settings: Settings) -> AsyncIterator[None]:
    if not settings.metrics.port:
        yield
        return
    host, port = str(settings.metrics.host), settings.metrics.port_of(service)
    render = partial(exposition, service, version("caisson"))
    async with serve_metrics(host, port, render), Tasks() as tasks:
        tasks.every(0, measure_lag)
        with reporting(partial(_certificate, service, settings)):
            yield


async def _certificate(service: str, settings: Settings) -> list[Metric]:
    path = worker_folder(settings) if service in ("vmm", "netgw") else settings.cluster.tls_dir
    if not (settings.cluster.enabled and path):
        return []
    held = CredentialFolder(path).current().info
    return [
        gauge("certificate_start_time_seconds", "When it became valid.", held.issued),
        gauge("certificate_end_time_seconds", "When it expires.", held.expires),
    ]
