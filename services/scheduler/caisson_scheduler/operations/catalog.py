"""Templates: the built-in ones, as workers report them, and those that users have built."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from caisson_lib.database import Connection, Database
from caisson_lib.model.scopes import tenant_of
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.api.v1.template_pb2 import Template
from caisson_scheduler.clients.retry import retry_until_worker_online
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db import templates
from caisson_scheduler.db.templates import TemplateVersion
from caisson_scheduler.keys.loans import lending_for_template
from caisson_scheduler.model.placement import NoWorkerError, candidates
from caisson_scheduler.model.shape import Shape, default_shape
from caisson_scheduler.model.template_names import BUILT, split_tag
from caisson_scheduler.model.worker import PlacementRequest, Worker
from caisson_scheduler.placement.failover import Failover, connect_first, starting_on
from caisson_scheduler.placement.worker_cache import WorkerCache

DEFAULT_TEMPLATE = "base"


def built_in(known: Sequence[Worker]) -> dict[str, Template]:
    return _merged(offer for worker in known for offer in worker.report.templates)


async def describe(
    connection: Connection, known: Sequence[Worker], built: Sequence[Template]
) -> None:
    """Fills in the tags of built templates, and the shapes that their default tag is ready in."""
    keys = await templates.add_tags(connection, built)
    offers = _merged(offer for worker in known for offer in worker.report.built_templates)
    for template in built:
        if offer := offers.get(keys.get(template.id, "")):
            template.prepared_shapes.extend(offer.prepared_shapes)


def _merged(offers: Iterable[Template]) -> dict[str, Template]:
    merged: dict[str, Template] = {}
    for offer in offers:
        blank = Template(name=offer.name, description=offer.description)
        shapes = merged.setdefault(offer.name, blank).prepared_shapes
        shapes.extend([shape for shape in offer.prepared_shapes if shape not in shapes])
    return merged


@dataclass
class Catalog:
    settings: SchedulerSettings
    database: Database
    vmm: VmmClient
    worker_cache: WorkerCache

    async def known_workers(self) -> list[Worker]:
        """Waits until one is online."""

        async def attempt() -> list[Worker]:
            known = await self.database.query(self.worker_cache.exact)
            if not any(worker.online for worker in known):
                raise NoWorkerError
            return sorted(known, key=lambda w: (not w.online, not w.responsive, bool(w.problem)))

        return await retry_until_worker_online(self.settings.patience_seconds, attempt)

    async def built_version(self, text: str, visible: str, scope: str) -> TemplateVersion | None:
        """The build that a user means, unless it is a built-in template, a snapshot or nothing."""
        name, tag = split_tag(text)
        if name.startswith(BUILT):
            raise templates.not_found(text)
        async with self.database.connection() as connection:
            template = await templates.find(connection, name, visible, scope)
            if not template:
                return None
            # One that is older than a built-in template of its name is still `name:default`.
            if tag is None and any(
                each.offers(name) for each in await self.worker_cache.recent(connection)
            ):
                return None
            return await templates.version(connection, template, tag)

    async def resolve(self, text: str, scope: str) -> tuple[str, Shape]:
        """What workers call a template, and its default shape."""
        if version := await self.built_version(text, scope, scope):
            return version.key, version.shape
        if text.strip() not in built_in(await self.known_workers()):
            raise templates.not_found(text)
        return text.strip(), default_shape(self.settings)

    async def prepare(self, template: str, shape: Shape, scope: str) -> AsyncGenerator[str, None]:
        """Prepares a template on the worker that a create would choose, and yields its progress.

        Other workers follow in the background, once it is in use.
        """
        failover = Failover(self.worker_cache)

        async def choose() -> Worker:
            request = failover.steer(PlacementRequest(shape, template), scope)
            able = candidates(await self.database.query(self.worker_cache.exact), request)
            return max(able, key=lambda worker: (worker.fits(shape), worker.rank(request)))

        while True:
            with failover.attempt():
                worker = await retry_until_worker_online(self.settings.patience_seconds, choose)
                address = worker.report.address
                await connect_first(self.vmm, self.worker_cache, worker.id, address)
                progress = self.vmm.prepare(address, template, shape, tenant_of(scope))
                with starting_on(worker.id, self.worker_cache):
                    async with (
                        lending_for_template(self.database, address, template),
                        aclosing(progress) as lines,
                    ):
                        async for line in lines:
                            yield line
                return
