"""QuotaService."""

from collections.abc import Sequence
from datetime import UTC, datetime

from google.protobuf.timestamp_pb2 import Timestamp

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import governed_scope, requested_scope
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import quota_pb2 as pb
from caisson_scheduler.db import accounts
from caisson_scheduler.db.accounts import Account
from caisson_scheduler.model import metering
from caisson_scheduler.model.paging import DEFAULT_PAGE_SIZE, check_token
from caisson_scheduler.model.records import timestamp
from caisson_scheduler.operations.deps import Backends


class QuotaServicer:
    def __init__(self, backends: Backends) -> None:
        self._database = backends.database
        self._grants = backends.grants

    async def SetQuota(self, request: pb.SetQuotaRequest) -> pb.SetQuotaResponse:
        scope = governed_scope(request.scope, current_caller().scope)
        # First, so that no change goes unrecorded. Holding the row meanwhile would stall creates.
        await self._grants.record_quota(scope, _summary(request))
        async with self._database.connection() as connection:
            quota = await accounts.set_quota(connection, scope, request.quota, request.clear)
        return pb.SetQuotaResponse(quota=quota)

    async def GetUsage(self, request: pb.GetUsageRequest) -> pb.GetUsageResponse:
        scope = requested_scope(request.scope, current_caller().scope)
        async with self._database.connection() as connection:
            (usage,) = await _usages(connection, [await accounts.get(connection, scope)], request)
        return pb.GetUsageResponse(usage=usage)

    async def ListUsage(self, request: pb.ListUsageRequest) -> pb.ListUsageResponse:
        scope = requested_scope(request.scope, current_caller().scope)
        size = request.page_size or DEFAULT_PAGE_SIZE
        # It is the first scope of its page.
        check_token(request.page_token, r"[a-z0-9._/-]*")
        async with self._database.connection() as connection:
            found = await accounts.page(connection, scope, request.page_token, size + 1)
            usages = await _usages(connection, found[:size], request)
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
    found: Sequence[Account],
    request: pb.GetUsageRequest | pb.ListUsageRequest,
) -> list[pb.ScopeUsage]:
    since = _moment(request.since) if request.HasField("since") else None
    until = _moment(request.until) if request.HasField("until") else None
    period = metering.period(since, until, await accounts.now(connection))
    firsts = await accounts.before(connection, found, period.since)
    lasts = await accounts.before(connection, found, period.until)
    bounds = await accounts.effective_quotas(connection, [account.scope for account in found])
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
