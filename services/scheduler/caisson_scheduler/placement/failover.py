"""Tries a start that failed on another worker.

The cause may be the worker's or the template's, and the scheduler cannot tell which. So a failure
steers only the same tenant's starts of the same template. It makes no worker unhealthy.
"""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import replace

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import tenant_of
from caisson_scheduler.clients.retry import StartError, is_outage
from caisson_scheduler.clients.vmm import VmmClient, WorkerLostError
from caisson_scheduler.model.placement import NoWorkerError, Placement
from caisson_scheduler.model.worker import PlacementRequest
from caisson_scheduler.placement import reservation
from caisson_scheduler.placement.queue import Ticket
from caisson_scheduler.placement.worker_cache import WorkerCache

# On how many workers a start is tried, by why it failed. A boot that hangs takes minutes to fail.
_WORKERS = {
    Reason.INTERNAL: 3,
    Reason.DISK_FULL: 3,
    Reason.SANDBOX_LOST: 3,
    Reason.GUEST_FAULT: 3,
    Reason.NOT_RESIDENT: 3,
    Reason.UNAVAILABLE: 3,
    Reason.STORE_UNAVAILABLE: 2,
    Reason.SNAPSHOT_INCOMPATIBLE: 2,
    Reason.TEMPLATE_BUILD_FAILED: 2,
}


async def connect_first(vmm: VmmClient, cache: WorkerCache, worker_id: str, address: str) -> None:
    """Gives up a worker that cannot be dialled. Only for a VM that it was never asked to start.

    Once it has been asked, the VM may run there whatever became of the call.
    """
    if cache.has_other_than(worker_id):
        try:
            await vmm.connect(address)
        except CaissonError as error:
            raise StartError(worker_id, CaissonError(Reason.UNAVAILABLE, error.message)) from None


@contextmanager
def starting_on(worker_id: str, cache: WorkerCache, movable: bool = True) -> Iterator[None]:
    """For a call that starts a VM or prepares a base. Marks a failure that another may not have."""
    try:
        yield
    except CaissonError as error:
        if is_outage(error) or error.reason not in _WORKERS:
            raise
        if error.reason == Reason.NOT_RESIDENT and not isinstance(error, WorkerLostError):
            # Its netgw is away. With nowhere else to go, that is an outage to be waited out.
            error = CaissonError(Reason.UNAVAILABLE, error.message)
            movable = movable and cache.has_other_than(worker_id)
        raise (StartError(worker_id, error) if movable else error) from None


class Failover:
    """One call's attempts. Loop over `with attempt()`, and `reserve` within `placing()`.

    With a ticket it waits its turn. A start that has failed had its turn, and does not wait again.
    """

    def __init__(self, cache: WorkerCache, ticket: Ticket | None = None) -> None:
        self._cache = cache
        self._ticket = ticket
        self._failures: list[StartError] = []
        self._source = ("", "")

    def steer(self, request: PlacementRequest, scope: str) -> PlacementRequest:
        self._source = tenant_of(scope), request.template
        return replace(
            request,
            avoid=self._cache.failed_lately(self._source),
            exclude=frozenset(failure.worker_id for failure in self._failures),
            healthy_only=request.healthy_only or bool(self._failures),
        )

    async def reserve(
        self, connection: Connection, request: PlacementRequest, scope: str, count: int = 1
    ) -> list[Placement]:
        request = self.steer(request, scope)
        if self._ticket and not self._failures:
            request = self._ticket.ask(request, scope, count)
        return await reservation.reserve(connection, self._cache, request, count)

    def placing(self) -> AbstractAsyncContextManager[None]:
        return self._ticket.placing() if self._ticket else nullcontext()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Swallows a failure that is worth another worker. If none is left, raises the last one."""
        try:
            yield
        except StartError as error:
            self._failures.append(error)
            self._cache.note_failure(self._source, error.worker_id)
            if len(self._failures) >= _WORKERS[error.reason]:
                raise
        except CaissonError as error:
            nowhere = isinstance(error, NoWorkerError) or error.reason == Reason.NO_CAPACITY
            raise (self._failures[-1] if self._failures and nowhere else error) from None
