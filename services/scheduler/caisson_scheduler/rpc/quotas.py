"""QuotaService."""

from collections.abc import Sequence
from datetime import UTC, datetime

from google.protobuf.timestamp_pb2 import Timestamp

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection, Database
from caisson_lib.model.scopes import governed_scope, requested_scope
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import quota_pb2 as pb
from caisson_scheduler.clients.vault import VaultClient
from caisson_scheduler.controllers.stored_bytes import StoredBytes
from caisson_scheduler.db import quotas
from caisson_scheduler.db.quotas import UsageRecord
from caisson_scheduler.model import metering
from caisson_scheduler.model.paging import DEFAULT_PAGE_SIZE, check_token
from caisson_scheduler.model.timestamps import timestamp


class QuotaServicer:
    def __init__(self, database: Database, vault: VaultClient, stored: StoredBytes) -> None:
        self._database = database
        self._vault = vault
        self._stored = stored

    async def SetQuota(self, request: pb.SetQuotaRequest) -> pb.SetQuotaResponse:
        scope = governed_scope(request.scope, current_caller().scope)
        # First, so that no change goes unrecorded. Holding the row meanwhile would stall creates.
        await self._vault.record_quota(scope, _summary(request))
        quota = await self._database.query(quotas.set_quota, scope, request.quota, request.clear)
        return pb.SetQuotaResponse(quota=quota)

    async def GetUsage(self, request: pb.GetUsageRequest) -> pb.GetUsageResponse:
        scope = requested_scope(request.scope, current_caller().scope)
        async with self._database.connection() as connection:
            await quotas.post_charges(connection)
            (usage,) = await _usages(connection, [await quotas.get(connection, scope)], request)
        await self._stored.fill_in([usage])
        return pb.GetUsageResponse(usage=usage)

    async def ListUsage(self, request: pb.ListUsageRequest) -> pb.ListUsageResponse:
        scope = requested_scope(request.scope, current_caller().scope)
        size = request.page_size or DEFAULT_PAGE_SIZE
        # It is the first scope of its page.
        check_token(request.page_token, r"[a-z0-9._/-]*")
        async with self._database.connection() as connection:
            await quotas.post_charges(connection)
            found = await quotas.page(connection, scope, request.page_token, size + 1)
            usages = await _usages(connection, found[:size], request)
        await self._stored.fill_in(usages)
        token = found[size].scope if found[size:] else ""
        return pb.ListUsageResponse(usages=usages, next_page_token=token)


def _summary(request: pb.SetQuotaRequest) -> str:
    limits = [f"{field.name} {most}" for field, most in request.quota.ListFields()]
    return ", ".join(limits + ["other limits removed"] * request.clear)


def _moment(given: Timestamp) -> datetime:
    try:
        return given.ToDatetime(UTC)
    except ValueError:
        raise CaissonError(Reason.INVALID_ARGUMENT, "Give a time in the years 1 to 9999.") from None


async def _usages(
    connection: Connection,
    found: Sequence[UsageRecord],
    request: pb.GetUsageRequest | pb.ListUsageRequest,
) -> list[pb.ScopeUsage]:
    since = _moment(request.since) if request.HasField("since") else None
    until = _moment(request.until) if request.HasField("until") else None
    period = metering.period(since, until, await quotas.now(connection))
    firsts = await quotas.before(connection, found, period.since)
    lasts = await quotas.before(connection, found, period.until)
    bounds = await quotas.effective_quotas(connection, [record.scope for record in found])
    return [
        pb.ScopeUsage(
            scope=scope,
            quota=quota,
            effective_quota=bound,
            held=pb.Holdings(
                sandboxes=held.sandboxes,
                cpus=held.cpus,
                memory_mib=held.memory_mib,
                storage_mib=held.storage_mib,
            ),
            consumed=metering.consumed(first, last, period),
            since=timestamp(period.since) if since else None,
            until=timestamp(period.until),
        )
        for (scope, quota, held), bound, first, last in zip(
            found, bounds, firsts, lasts, strict=True
        )
    ]
