"""Templates, as workers report them."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from caisson_lib.errors import CaissonError, Reason
from caisson_proto.api.v1.template_pb2 import Template
from caisson_scheduler.backends import Backends
from caisson_scheduler.outages import once_a_worker_is_online
from caisson_scheduler.placement import NoWorkerError, Worker, candidates
from caisson_scheduler.shapes import Size
from caisson_scheduler.store import workers

DEFAULT_TEMPLATE = "base"


async def all_templates(backends: Backends) -> list[Template]:
    async def attempt() -> list[Worker]:
        async with backends.database.connection() as connection:
            if known := await workers.load(connection):
                return known
        raise NoWorkerError

    merged: dict[str, Template] = {}
    for worker in await once_a_worker_is_online(backends.settings.patience_seconds, attempt):
        for offer in worker.report.templates:
            blank = Template(name=offer.name, description=offer.description)
            shapes = merged.setdefault(offer.name, blank).prepared_shapes
            shapes.extend([shape for shape in offer.prepared_shapes if shape not in shapes])
    return [merged[name] for name in sorted(merged)]


async def prepare(backends: Backends, template: str, size: Size) -> AsyncGenerator[str, None]:
    """Prepares a template on every worker that could run it, giving lines of progress."""

    async def attempt() -> list[Worker]:
        async with backends.database.connection() as connection:
            return candidates(await workers.load(connection), size, template)

    for worker in await once_a_worker_is_online(backends.settings.patience_seconds, attempt):
        lines = backends.machines.prepare(worker.report.address, template, size)
        async with aclosing(lines):
            async for line in lines:
                yield line


def not_ready(template: str, size: Size) -> CaissonError:
    return CaissonError(
        Reason.TEMPLATE_NOT_READY,
        f"Template {template!r} has yet to be prepared for {size}. "
        "Call PrepareTemplate, or create without require_prepared.",
    )
