"""Two schedulers and two vaults on one database, and the uses that need a session of it."""

from contextlib import AsyncExitStack, asynccontextmanager

from caisson_lib.base.errors import CaissonError, Reason
from caisson_scheduler.db import replicas
from tests.scheduler.cluster import Cluster, eventually
from tests.support.vault import Replicas


async def patiently(use):
    """Gives its first true result. Until then, it may fail only as an outage."""

    async def attempt():
        try:
            return await use()
        except CaissonError as error:
            assert error.reason == Reason.UNAVAILABLE, error.message

    return await eventually(attempt)


class Services:
    def __init__(self, schedulers, vaults):
        self.schedulers, self.vaults = schedulers, vaults

    async def living(self):
        async with self.schedulers[0].runner.database.connection() as connection:
            return await replicas.live(connection)

    async def hold_their_locks(self):
        return await self.living() == [each.runner.session.replica_id for each in self.schedulers]

    async def hear_each_other(self, name):
        """By notifications, which nothing else stands in for here."""
        change = self.schedulers[-1].runner.session.next_change()
        await self.schedulers[0].create()
        await eventually(change.is_set)
        async with self.vaults[-1].WatchRights(worker_id="w1") as stream:
            messages = aiter(stream)
            await anext(messages)
            await self.vaults[0].secret(scope=name)
            async for message in messages:
                if name in message.scopes:
                    return True
        raise AssertionError("The stream ended.")


@asynccontextmanager
async def running_services(url, folder, replicas=2):
    async with Cluster(url) as cluster, AsyncExitStack() as stack:
        vaults = Replicas(folder, url)
        yield Services(
            [await cluster.scheduler() for _ in range(replicas)],
            [await stack.enter_async_context(vaults.start(f"v{n}")) for n in range(replicas)],
        )
