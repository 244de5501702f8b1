"""Makes sandboxes: from a warm VM where there is one, else by placing and starting a new VM."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model import environment
from caisson_lib.model.scopes import requested_scope, tenant_of
from caisson_proto.api.v1.sandbox_pb2 import CreateSandboxRequest
from caisson_proto.vault.v1.grant_pb2 import Grant
from caisson_scheduler.controllers.warm_pools import Pools
from caisson_scheduler.db import (
    RacedError,
    accounts,
    idempotency,
    objects,
    sandboxes,
    snapshots,
    volumes,
)
from caisson_scheduler.db.idempotency import Request
from caisson_scheduler.db.timers import bounds
from caisson_scheduler.model.ids import is_name, new_id
from caisson_scheduler.model.ingress import Ingress
from caisson_scheduler.model.lifetimes import at_birth
from caisson_scheduler.model.placement import Need, Worker, unknown_template
from caisson_scheduler.model.pool_sizing import PoolKey
from caisson_scheduler.model.records import Operation, Sandbox, Snapshot
from caisson_scheduler.model.shape import default_size, requested_size
from caisson_scheduler.model.states import Action
from caisson_scheduler.model.timers import Timers
from caisson_scheduler.operations import attachments, reservation, templates
from caisson_scheduler.operations.deps import Backends
from caisson_scheduler.operations.failover import Failover, connect_first, starting_on
from caisson_scheduler.operations.retry import StartError, once_a_worker_is_online
from caisson_scheduler.operations.runner import Operations
from caisson_scheduler.operations.steps.create import SpoiltWarmMachineError
from caisson_scheduler.operations.worker_cache import FleetView

_UNUSABLE_BASE = "The template was prepared, but no VM started from it. See the vmm's log."


class Creation:
    def __init__(self, backends: Backends, operations: Operations, pools: Pools) -> None:
        self._backends = backends
        self._operations = operations
        self._pools = pools

    async def create(
        self, asked: CreateSandboxRequest, scope: str, *, bounded: bool = True
    ) -> Sandbox:
        """Its scope's lifetimes apply if it is `bounded`."""
        request = idempotency.identify(scope, asked.idempotency_key, asked)
        if bounded:
            asked = await self._with_lifetime(asked, scope)
        draft = self._draft(asked, scope)
        poolable = self._backends.settings.pool_size and not (
            asked.skip_pool or asked.volumes or asked.cold
        )
        # A built-in template's name is its pool's too, which spares the usual create a lookup.
        sandbox = (
            await self._claim(draft, request) if poolable and is_name(draft.template) else None
        )
        if sandbox is None:
            draft = await self._resolved(asked, scope)
            if poolable and draft.under_way.template_key:
                sandbox = await self._claim(draft, request)
        if sandbox is None:
            sandbox = await self._start_prepared(asked, scope, request)
        if poolable and not sandbox.image_id:
            self._pools.note_use(PoolKey(draft.template_key, sandbox.size), sandbox.scope)
        return sandbox

    async def _with_lifetime(self, asked: CreateSandboxRequest, scope: str) -> CreateSandboxRequest:
        async with self._backends.database.connection() as connection:
            limits = await bounds(connection, requested_scope(asked.scope, scope))
        bound = copy(asked)
        bound.timers.lifetime_seconds = at_birth(Timers(), asked.timers, limits).lifetime_seconds
        return bound

    async def _resolved(self, asked: CreateSandboxRequest, scope: str) -> Sandbox:
        """A draft, with the build that its template stands for just now."""
        draft = self._draft(asked, scope)
        version = await templates.built_version(self._backends, draft.template, scope, draft.scope)
        if not version:
            return draft
        operation = replace(draft.under_way, template_key=version.key)
        return replace(draft, size=requested_size(asked.shape, version.size), operation=operation)

    def _draft(self, asked: CreateSandboxRequest, scope: str) -> Sandbox:
        settings = self._backends.settings
        environment.check(asked.env, "the sandbox")
        own_scope = requested_scope(asked.scope, scope)
        timers = Timers(idle_suspend_seconds=settings.default_idle_suspend_seconds)
        return Sandbox(
            id=new_id(),
            scope=own_scope,
            template=asked.template.strip() or templates.DEFAULT_TEMPLATE,
            size=requested_size(asked.shape, default_size(settings)),
            labels=asked.labels,
            env=asked.env,
            policy=asked.policy,
            secrets=_secret_names(asked.secrets),
            grant=Grant(scope=own_scope),
            # The vault also knows whether a scope other than the caller's exists.
            in_vault=bool(asked.policy.ByteSize() or asked.secrets or own_scope != scope),
            timers=timers.changed_by(asked.timers),
            operation=Operation(
                new_id(), Action.CREATE, cold=asked.cold, lease_seconds=asked.lease_seconds
            ),
            ingress=Ingress().changed_by(asked.ingress),
        )

    async def _claim(self, draft: Sandbox, request: Request | None) -> Sandbox | None:
        async def begin() -> Sandbox | None:
            async with self._backends.database.connection() as connection:
                owner = self._backends.presence.number
                return await sandboxes.claim_warm(connection, draft, owner, request)

        try:
            return await self._operations.launch(draft.under_way.id, begin)
        except SpoiltWarmMachineError:
            return None

    async def _start_prepared(
        self, asked: CreateSandboxRequest, scope: str, request: Request | None
    ) -> Sandbox:
        """The worker says whether a template is ready: its last heartbeat may be out of date."""
        tried: list[Worker] = []
        failover = Failover(self._backends.fleet)
        attempt = partial(self._start, asked, scope, request, tried, failover)
        prepared: set[str] = set()
        while True:
            with failover.attempt():
                try:
                    return await once_a_worker_is_online(
                        self._backends.settings.patience_seconds, attempt
                    )
                except CaissonError as error:
                    if error.reason != Reason.TEMPLATE_NOT_READY or not tried:
                        raise
                    if tried[-1].id in prepared:
                        # It has dropped the base again, as it does one that will not restore.
                        failed = CaissonError(Reason.TEMPLATE_BUILD_FAILED, _UNUSABLE_BASE)
                        raise StartError(tried[-1].id, failed) from None
                prepared.add(tried[-1].id)
                await self._prepare(asked, scope, tried[-1])

    async def _prepare(self, asked: CreateSandboxRequest, scope: str, worker: Worker) -> None:
        draft = await self._resolved(asked, scope)
        if asked.require_prepared:
            raise templates.not_ready(draft.template, draft.size)
        async with self._backends.database.connection() as connection:
            await accounts.check_sandbox(connection, draft.scope, draft.size)
        await connect_first(self._backends, worker.id, worker.report.address)
        with starting_on(worker.id, self._backends.fleet):
            await self._backends.machines.prepare_quietly(
                worker.report.address, draft.template_key, draft.size, tenant_of(draft.scope)
            )

    async def _start(
        self,
        asked: CreateSandboxRequest,
        scope: str,
        request: Request | None,
        tried: list[Worker],
        failover: Failover,
    ) -> Sandbox:
        while True:
            if earlier := await self._operations.replay(request):
                return await self._operations.visible(earlier[0], scope)
            draft = await self._resolved(asked, scope)
            begin = partial(self._reserve, draft, asked, scope, request, tried, failover)
            try:
                return await self._operations.launch(draft.under_way.id, begin)
            except RacedError:
                continue

    async def _reserve(
        self,
        draft: Sandbox,
        asked: CreateSandboxRequest,
        scope: str,
        request: Request | None,
        tried: list[Worker],
        failover: Failover,
    ) -> Sandbox:
        fleet = self._backends.fleet
        async with self._backends.database.transaction() as connection:
            await idempotency.note(connection, request, draft.under_way.id, draft.id, [draft.id])
            snapshot = await _snapshot_named(connection, fleet, draft, scope)
            if snapshot:
                draft = _from_snapshot(draft, snapshot, asked)
            elif asked.cold:
                raise CaissonError(
                    Reason.INVALID_ARGUMENT,
                    f"Only a snapshot can be started cold, and {draft.template!r} is not one.",
                )
            if draft.mounts or asked.volumes:
                draft = await attachments.with_volumes(connection, draft, asked.volumes, scope)
            need = Need(draft.size, draft.template_key, prefer=tried[-1].id if tried else "")
            if snapshot:
                need = await reservation.need_of(connection, draft)
            elif self._backends.cluster.enabled:
                # So that other workers prepare the template, even if no pool is asked for.
                self._pools.note_use(
                    PoolKey(draft.template_key, draft.size), draft.scope, creates=0
                )
            placements = await reservation.reserve(
                connection, fleet, failover.need(need, draft.scope)
            )
            tried.append(placements[0].worker)
            owner = self._backends.presence.number
            sandbox = await sandboxes.insert(connection, draft, placements[0].worker.id, owner)
            await volumes.attach(connection, sandbox.id, sandbox.mounts)
            if snapshot:
                await objects.hold(connection, sandbox.id, snapshot.image_id)
        await reservation.clear(self._backends.machines, placements)
        return sandbox


def _secret_names(names: Sequence[str]) -> tuple[str, ...]:
    if any("\0" in name for name in names):
        raise CaissonError(Reason.INVALID_ARGUMENT, "A secret's name cannot hold a NUL character.")
    return tuple(dict.fromkeys(names))


async def _snapshot_named(
    connection: Connection, fleet: FleetView, draft: Sandbox, scope: str
) -> Snapshot | None:
    """The snapshot that stands in for a template, if the name is no template's."""
    if draft.under_way.template_key:
        return None
    known = await fleet.recent(connection)
    if any(worker.offers(draft.template) for worker in known):
        return None
    snapshot = await snapshots.find(connection, draft.template, scope, [draft.scope])
    if known and not snapshot:
        raise unknown_template(known, draft.template)
    return snapshot


def _from_snapshot(draft: Sandbox, snapshot: Snapshot, asked: CreateSandboxRequest) -> Sandbox:
    """The snapshot gives its shape, environment and volumes, but no rights."""
    if requested_size(asked.shape, snapshot.size) != snapshot.size:
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"Snapshot {draft.template!r} has {snapshot.size}, and runs in no other shape. "
            "Leave the shape out.",
        )
    env = {**snapshot.env, **draft.env}
    # An earlier release may have let the snapshot have more, and it must still start.
    if draft.env:
        environment.check(env, "the snapshot and the call")
    return replace(
        draft,
        size=snapshot.size,
        env=env,
        mounts=snapshot.mounts,
        operation=replace(
            draft.under_way, image_id=snapshot.image_id, placeholders=snapshot.placeholders
        ),
    )
