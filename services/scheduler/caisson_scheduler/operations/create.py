"""Create: resolves the template, claims a warm VM or places a new one, and starts it.

`Creator` records the sandbox on a worker, and `Create.run` then gives it a grant and a VM.
A sandbox whose caller was never answered is removed, not finished.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Connection, Database
from caisson_lib.model import environment
from caisson_lib.model.scopes import requested_scope, tenant_of
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.api.v1.sandbox_pb2 import CreateSandboxRequest
from caisson_proto.vault.v1.grant_pb2 import Grant
from caisson_scheduler.clients.retry import StartError, is_outage, wait_for_a_worker
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db import (
    RacedError,
    idempotency,
    objects,
    recordings,
    restore_points,
    sandboxes,
    snapshots,
    volumes,
)
from caisson_scheduler.db.idempotency import IdempotencyKey
from caisson_scheduler.db.restore_points import RestorePoint
from caisson_scheduler.db.timers import bounds
from caisson_scheduler.engine.operation import Operation, OperationContext
from caisson_scheduler.engine.runner import OperationRunner
from caisson_scheduler.keys.loans import lending_for_template
from caisson_scheduler.keys.record_cipher import RecordCipher
from caisson_scheduler.model import checkpoints, lifetimes, mounts
from caisson_scheduler.model.ids import is_name, new_id
from caisson_scheduler.model.ingress import Ingress
from caisson_scheduler.model.mounts import Mount
from caisson_scheduler.model.placement import NoWorkerError, unknown_template
from caisson_scheduler.model.pool_sizing import PoolKey
from caisson_scheduler.model.records import Sandbox, Snapshot
from caisson_scheduler.model.shape import default_shape, requested_shape, require_boot
from caisson_scheduler.model.states import Verb
from caisson_scheduler.model.timers import Timers
from caisson_scheduler.model.worker import PlacementRequest, Worker
from caisson_scheduler.operations.catalog import DEFAULT_TEMPLATE, Catalog
from caisson_scheduler.placement import reservation
from caisson_scheduler.placement.failover import Failover, connect_first, starting_on
from caisson_scheduler.placement.pool_demand import PoolDemand
from caisson_scheduler.placement.queue import Queue, Ticket, wait_of
from caisson_scheduler.placement.worker_cache import WorkerCache

_UNUSABLE_BASE = "The template was prepared, but no VM started from it. See the vmm's log."


class _WarmVmUnusableError(CaissonError):
    """The create can be tried again without the pool."""


class _UnpreparedError(CaissonError):
    """Only the worker can say that it has no base: its last heartbeat may be out of date."""

    def __init__(self, worker: Worker, cause: CaissonError) -> None:
        super().__init__(cause.reason, cause.message)
        self.worker = worker


@dataclass(frozen=True)
class _Plan:
    asked: CreateSandboxRequest
    # The caller's.
    scope: str
    key: IdempotencyKey | None
    # Each attempt gives these two new ids, so that what a failed one left is never taken for it.
    draft: Sandbox
    operation: "Create"
    # The snapshot whose variables the draft has.
    snapshot_id: str = ""

    @property
    def pool(self) -> PoolKey:
        return PoolKey(self.operation.template_key or self.draft.template, self.draft.shape)


@dataclass
class Creator:
    runner: OperationRunner
    catalog: Catalog
    cipher: RecordCipher
    demand: PoolDemand
    settings: SchedulerSettings
    database: Database
    vmm: VmmClient
    worker_cache: WorkerCache
    tasks: Tasks
    replica_id: int
    clustered: bool
    queue: Queue

    async def create(
        self, asked: CreateSandboxRequest, scope: str, *, bounded: bool = True
    ) -> Sandbox:
        """Its scope's lifetimes apply if it is `bounded`."""
        plan = await self._plan(asked, scope, bounded)
        with self.queue.ticket(Verb.CREATE, plan.key, wait_of(asked)) as ticket:
            return await ticket.in_turn(partial(self._claim_or_place, plan, ticket))

    async def _claim_or_place(self, plan: _Plan, ticket: Ticket) -> Sandbox:
        asked, sandbox = plan.asked, None
        special = asked.volumes or asked.cold or asked.reserve_memory
        poolable = self.settings.pool_size and not (asked.skip_pool or special)
        # A built-in template's name is its pool's too, which saves the usual create a lookup.
        if poolable and is_name(plan.draft.template):
            sandbox = await self.tasks.finish(self._claim(plan, ticket))
        if not sandbox:
            plan = await self._resolve(plan)
            if poolable and plan.operation.template_key:
                sandbox = await self.tasks.finish(self._claim(plan, ticket))
        sandbox = sandbox or await self._place_with_retries(plan, ticket)
        if poolable and not sandbox.object_id:
            self.demand.add(PoolKey(plan.pool.template, sandbox.shape), sandbox.scope)
        return sandbox

    async def _plan(self, asked: CreateSandboxRequest, scope: str, bounded: bool) -> _Plan:
        settings, own_scope = self.settings, requested_scope(asked.scope, scope)
        timers = Timers(idle_suspend_seconds=settings.default_idle_suspend_seconds)
        limits = await self.database.query(bounds, own_scope) if bounded else lifetimes.Bounds()
        timers = lifetimes.at_creation(timers, asked.timers, limits)
        environment.check(asked.env, "the sandbox")
        draft = Sandbox(
            id="",
            scope=own_scope,
            template=asked.template.strip() or DEFAULT_TEMPLATE,
            shape=requested_shape(asked.shape, default_shape(settings)),
            labels=asked.labels,
            env=await self.cipher.seal_env(own_scope, asked.env),
            policy=asked.policy,
            secrets=_secret_names(asked.secrets),
            grant=Grant(scope=own_scope),
            # The vault also knows whether a scope other than the caller's exists.
            in_vault=bool(asked.policy.ByteSize() or asked.secrets or own_scope != scope),
            timers=timers,
            lease_seconds=asked.lease_seconds,
            reserve_memory=asked.reserve_memory,
            checkpoint_seconds=checkpoints.interval(
                settings.default_checkpoint_seconds, asked.timers
            ),
            ingress=Ingress().changed_by(asked.ingress),
        )
        key = idempotency.identify(scope, asked.idempotency_key, asked)
        operation = Create(cold=asked.cold)
        return _Plan(asked, scope, key, draft, operation)

    async def _resolve(self, plan: _Plan) -> _Plan:
        """Fixes the build that the template stands for, if it is a built one."""
        draft = plan.draft
        built = await self.catalog.built_version(draft.template, plan.scope, draft.scope)
        shape = built.shape if built else default_shape(self.settings)
        draft = replace(draft, shape=requested_shape(plan.asked.shape, shape))
        operation = replace(plan.operation, template_key=built.key if built else "")
        return replace(plan, draft=draft, operation=operation)

    async def _with_env(self, plan: _Plan) -> _Plan:
        """Adds its snapshot's variables. That may need the vault, so it is no transaction."""
        snapshot = await self.database.query(_find_snapshot, self.worker_cache, plan)
        if (snapshot_id := snapshot.id if snapshot else "") == plan.snapshot_id:
            return plan
        kept = await self.cipher.open_env(snapshot.scope, snapshot.env) if snapshot else {}
        env = {**kept, **plan.asked.env}
        # An earlier release may have let the snapshot have more, and it must still start.
        if plan.asked.env:
            environment.check(env, "the snapshot and the call")
        draft = replace(plan.draft, env=await self.cipher.seal_env(plan.draft.scope, env))
        return replace(plan, draft=draft, snapshot_id=snapshot_id)

    async def _claim(self, plan: _Plan, ticket: Ticket) -> Sandbox | None:
        if not ticket.may_claim(plan.draft.scope):
            return None
        template, owner = plan.pool.template, self.replica_id
        operation = replace(plan.operation, id=new_id())
        draft = replace(plan.draft, operation=operation.dump())
        with self.runner.driving(operation.id), suppress(_WarmVmUnusableError):
            try:
                sandbox = await self.database.query(
                    sandboxes.claim_warm, draft, template, owner, plan.key
                )
            except CaissonError as error:
                if error.reason != Reason.QUOTA_EXCEEDED:
                    raise
                return None  # Placing meets the same quota, and waits for it.
            if sandbox:
                ticket.end("served")
                return await self.runner.drive(sandbox, operation)
        return None

    async def _place_with_retries(self, plan: _Plan, ticket: Ticket) -> Sandbox:
        failover = Failover(self.worker_cache, ticket)
        retry_timeout = self.settings.patience_seconds
        deadline = time.monotonic() + retry_timeout
        prepared: list[str] = []
        is_retry = False
        while True:
            with failover.attempt():  # Goes round again if another worker may do better.
                if earlier := await self.runner.replay(plan.key):
                    return await self.runner.visible(earlier[0], plan.scope)
                if is_retry:  # The template may have been rebuilt meanwhile.
                    plan = await self._resolve(plan)
                is_retry = True
                plan = await self._with_env(plan)
                try:
                    attempt = self._place(plan, failover, prefer=prepared[-1] if prepared else "")
                    return await self.tasks.finish(attempt)
                except RacedError:
                    continue
                except NoWorkerError:
                    await wait_for_a_worker(deadline)
                    continue
                except _UnpreparedError as error:
                    if error.worker.id in prepared:
                        # It has dropped the base again, as it does one that will not restore.
                        failed = CaissonError(Reason.TEMPLATE_BUILD_FAILED, _UNUSABLE_BASE)
                        raise StartError(error.worker.id, failed) from None
                    prepared.append(error.worker.id)
                    await self._prepare_base(plan, error.worker)
            deadline = time.monotonic() + retry_timeout

    async def _place(self, plan: _Plan, failover: Failover, prefer: str) -> Sandbox:
        """One attempt: reserves capacity on a worker, records the sandbox there and starts it."""
        sandbox_id, operation_id = new_id(), new_id()
        with self.runner.driving(operation_id):
            async with failover.placing(), self.database.transaction() as connection:
                await idempotency.note(connection, plan.key, operation_id, sandbox_id, [sandbox_id])
                # Looked up in the transaction that holds them, since either may be deleted.
                plan = await _with_snapshot(connection, self.worker_cache, plan)
                plan = await _with_volumes(connection, plan)
                operation = replace(plan.operation, id=operation_id)
                draft = replace(plan.draft, id=sandbox_id, operation=operation.dump())
                request = PlacementRequest(
                    draft.shape, plan.pool.template, prefer=prefer, recordings=draft.uses_recordings
                ).of(draft)
                if operation.object_id:
                    request = await reservation.to_restore(
                        connection, draft, operation.object_id, operation.cold
                    )
                    request = replace(request, reshapes=operation.reshapes)
                elif self.clustered:
                    # So that other workers prepare the template, even if no pool is asked for.
                    self.demand.add(plan.pool, draft.scope, creates=0)
                (placement,) = await failover.reserve(connection, request, draft.scope)
                worker = placement.worker
                sandbox = await sandboxes.insert(connection, draft, worker.id, self.replica_id)
                await volumes.attach(connection, sandbox.id, sandbox.mounts)
                if operation.object_id:
                    await objects.hold(connection, sandbox.id, operation.object_id)
            await reservation.destroy_evicted(self.vmm, [placement])
            try:
                return await self.runner.drive(sandbox, operation)
            except CaissonError as error:
                unprepared = error.reason == Reason.TEMPLATE_NOT_READY
                raise (_UnpreparedError(worker, error) if unprepared else error) from None

    async def _prepare_base(self, plan: _Plan, worker: Worker) -> None:
        draft, address = plan.draft, worker.report.address
        if plan.asked.require_prepared:
            raise CaissonError(
                Reason.TEMPLATE_NOT_READY,
                f"Template {draft.template!r} has yet to be prepared for {draft.shape}. "
                "Call PrepareTemplate, or create without require_prepared.",
            )
        await connect_first(self.vmm, self.worker_cache, worker.id, address)
        with starting_on(worker.id, self.worker_cache):
            async with lending_for_template(self.database, address, plan.pool.template):
                await self.vmm.prepare_quietly(address, *plan.pool, tenant_of(draft.scope))


def _secret_names(names: Sequence[str]) -> tuple[str, ...]:
    if any("\0" in name for name in names):
        raise CaissonError(Reason.INVALID_ARGUMENT, "A secret's name cannot hold a NUL character.")
    return tuple(dict.fromkeys(names))


async def _find_snapshot(
    connection: Connection, cache: WorkerCache, plan: _Plan
) -> Snapshot | None:
    """A name that is no template's may be a snapshot's."""
    draft = plan.draft
    if plan.operation.template_key:
        return None
    known = await cache.recent(connection)
    if any(worker.offers(draft.template) for worker in known):
        return None
    snapshot = await snapshots.find(connection, draft.template, plan.scope, [draft.scope])
    if known and not snapshot:
        raise unknown_template(known, draft.template)
    return snapshot


async def _with_snapshot(connection: Connection, cache: WorkerCache, plan: _Plan) -> _Plan:
    """A snapshot gives no policy and no secret."""
    draft, snapshot = plan.draft, await _find_snapshot(connection, cache, plan)
    if (snapshot.id if snapshot else "") != plan.snapshot_id:
        raise RacedError
    if not snapshot:
        if plan.asked.cold:
            raise CaissonError(
                Reason.INVALID_ARGUMENT,
                f"Only a snapshot can be started cold, and {draft.template!r} is not one.",
            )
        return plan
    shape = requested_shape(plan.asked.shape, snapshot.shape)
    cold = plan.operation.cold or snapshot.salvaged
    require_boot(f"Snapshot {draft.template!r}", snapshot.shape, shape, cold)
    draft = replace(draft, shape=shape, mounts=snapshot.mounts)
    operation = replace(
        plan.operation,
        object_id=snapshot.object_id,
        placeholders=snapshot.placeholders,
        cold=cold,
        reshapes=shape != snapshot.shape,
    )
    return replace(plan, draft=draft, operation=operation)


async def _with_volumes(connection: Connection, plan: _Plan) -> _Plan:
    """Adds the volumes asked for to the snapshot's, and locks them all until they are attached."""
    draft, asked = plan.draft, plan.asked.volumes
    if not (draft.mounts or asked):
        return plan
    named = [await volumes.require(connection, m.volume, plan.scope, [draft.scope]) for m in asked]
    ids = [*(volume.id for volume in named), *(mount.volume_id for mount in draft.mounts)]
    locked = await volumes.lock(connection, ids, plan.scope)
    if any(volume.id not in locked for volume in named):
        raise RacedError
    held, extra = mounts.combine(
        [mounts.of_snapshot(mount, locked.get(mount.volume_id)) for mount in draft.mounts],
        [mounts.new_mount(m, locked[volume.id]) for m, volume in zip(asked, named, strict=True)],
        plan.operation.cold,
    )
    mounts.check_layout((*held, *extra))
    for mount in extra:
        mounts.check_attachable(mount, locked[mount.volume_id])
    operation = replace(plan.operation, extra_mounts=extra)
    return replace(plan, draft=replace(draft, mounts=(*held, *extra)), operation=operation)


@dataclass(kw_only=True)
class Create(Operation):
    verb = Verb.CREATE
    needs_caller = True
    # What workers call its template, if that is a built one.
    template_key: str = ""
    # Its snapshot's object, the placeholders in that memory, and the volumes that it lacks.
    object_id: str = ""
    placeholders: Mapping[str, str] = field(default_factory=dict)
    extra_mounts: tuple[Mount, ...] = ()
    # Boot from the snapshot's disks, whatever else it holds.
    cold: bool = False
    # Its shape is not its snapshot's.
    reshapes: bool = False

    async def run(self, context: OperationContext) -> Sandbox:
        await failpoint("scheduler.create.begun")
        await self.start(context, self.object_id)
        if not self.object_id:
            return await context.succeed(context.sandbox)
        async with context.database.transaction() as connection:
            await sandboxes.lock(connection, [context.sandbox])
            return await self.finish(context, connection)

    async def start(self, context: OperationContext, object_id: str) -> None:
        """Gives a new sandbox its grant and its VM."""
        vmm, cache = context.vmm, context.worker_cache
        sandbox = await context.vault.issue_grant(context.sandbox, self.placeholders)
        await failpoint("scheduler.create.granted")
        if not sandbox.parent_id and sandbox.uses_recordings:
            use = recordings.Use.of(sandbox.scope, sandbox.policy)
            await context.database.query(recordings.prepare, use)
        if sandbox.from_pool:
            try:
                await vmm.bind(sandbox)
            except CaissonError as error:
                if is_outage(error):
                    raise
                raise _WarmVmUnusableError(error.reason, error.message) from None
        else:
            await connect_first(vmm, cache, sandbox.worker_id or "", sandbox.address)
            resolved = replace(sandbox, template=self.template_key or sandbox.template)
            with starting_on(sandbox.worker_id or "", cache):
                await vmm.start(resolved, object_id, self.extra_mounts, self.cold)
        await failpoint("scheduler.create.started")
        context.sandbox = replace(sandbox, object_id=object_id or None)

    async def finish(
        self, context: OperationContext, connection: Connection, detail: str = ""
    ) -> Sandbox:
        """Ends the creation of a sandbox that was started from a snapshot or forked."""
        sandbox = context.sandbox
        held = tuple(mount for mount in sandbox.mounts if mount not in self.extra_mounts)
        point = RestorePoint(sandbox.object_id or "", held, self.placeholders, self.cold)
        await restore_points.insert(connection, sandbox.id, point)
        notes = [f"it has a private copy of {m.volume!r}" for m in sandbox.mounts if m.private_copy]
        detail = "; ".join(filter(None, (detail, *notes)))
        return await context.succeed_in(connection, sandbox, detail)

    async def undo(self, context: OperationContext, error: CaissonError) -> CaissonError:
        # Without its record the VM is an orphan, which the reconciler destroys when it can.
        with suppress(CaissonError):
            await context.vmm.destroy(context.sandbox)
        await context.vault.revoke_grant(context.sandbox)
        async with context.database.transaction() as connection:
            await idempotency.forget(connection, self.id)
            await sandboxes.discard(connection, context.sandbox.id)
        return error
