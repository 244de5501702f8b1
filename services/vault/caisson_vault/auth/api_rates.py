"""Counts API calls against scopes' rates, for every replica of the api."""

from caisson_lib.database import Database
from caisson_lib.model.scopes import lineage
from caisson_proto.vault.v1.authentication_pb2 import SpendCallsResponse
from caisson_vault.db import call_meters
from caisson_vault.model.limits import AppliedLimit, parse_rate, spend


async def spend_calls(database: Database, scope: str, count: int) -> SpendCallsResponse:
    answer = SpendCallsResponse()
    async with database.transaction() as connection:
        locked = await call_meters.lock(connection, lineage(scope))
        now = max((each.time for each in locked), default=0)
        meters = [
            (AppliedLimit(f"of scope {each.scope or '/'}", parse_rate(each.rate), None), each.meter)
            for each in locked
        ]
        while answer.granted < count:
            if excess := spend(meters, now):
                answer.rule, answer.retry_after_seconds = excess
                break
            answer.granted += 1
        if answer.granted:
            await call_meters.save(connection, locked)
    return answer
