# Generated from _async/quotas.py by tools/sync_sdk.py. Do not edit.
"""`client.quotas`: what scopes may hold, and what they have used."""

import math
from datetime import datetime

from caisson._inputs import arguments
from caisson._inputs.arguments import whole_number
from caisson._model.convert import to_record
from caisson._model.units import Duration, Size, mebibytes, seconds
from caisson._sync.transport import Resource
from caisson.errors import InvalidArgumentError
from caisson.records.usage import Quota, ScopeUsage
from caisson_proto.api.v1 import quota_pb2 as pb

_MOST = 10**15


def _count(name: str, most: int | None) -> int | None:
    return None if most is None else whole_number(name, most, 0, _MOST)


def _size(name: str, most: Size | None) -> int | None:
    """Unlike a sandbox's size, it may be zero."""
    return None if most is None else _count(name, 0 if most in (0, "0") else mebibytes(most))


def _lifetime(name: str, duration: Duration | None) -> int | None:
    if duration is None:
        return None
    if not (length := math.ceil(seconds(duration))):
        raise InvalidArgumentError(f"{name} must be above zero. To remove it, clear the quota.")
    return length


class Quotas(Resource):
    def set(
        self,
        scope: str,
        *,
        sandboxes: int | None = None,
        cpus: int | None = None,
        memory: Size | None = None,
        storage: Size | None = None,
        default_lifetime: Duration | None = None,
        max_lifetime: Duration | None = None,
        clear: bool = False,
    ) -> Quota:
        """Bounds a scope below the key's own. What is not named stays, unless `clear`."""
        quota = pb.Quota(
            sandboxes=_count("sandboxes", sandboxes),
            cpus=_count("cpus", cpus),
            memory_mib=_size("memory", memory),
            storage_mib=_size("storage", storage),
            default_lifetime_seconds=_lifetime("default_lifetime", default_lifetime),
            max_lifetime_seconds=_lifetime("max_lifetime", max_lifetime),
        )
        request = pb.SetQuotaRequest(scope=arguments.scope(scope), quota=quota, clear=clear)
        reply = self._transport.call(request, pb.SetQuotaResponse, repeatable=True)
        return to_record(Quota, reply.quota)

    def usage(
        self,
        scope: str | None = None,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> ScopeUsage:
        """A scope's quota and usage. `since` and `until` are rounded down to whole hours of UTC."""
        request = pb.GetUsageRequest(
            scope=arguments.scope(scope),
            since=arguments.moment(since),
            until=arguments.moment(until),
        )
        reply = self._transport.call(request, pb.GetUsageResponse)
        return to_record(ScopeUsage, reply.usage)

    def list(
        self,
        *,
        scope: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
    ) -> list[ScopeUsage]:
        """As `usage`, for each scope at or below one that has had a quota or held anything."""
        request = pb.ListUsageRequest(
            scope=arguments.scope(scope),
            since=arguments.moment(since),
            until=arguments.moment(until),
        )
        found = self._transport.collect(request, pb.ListUsageResponse, limit)
        return [to_record(ScopeUsage, each) for each in found]
