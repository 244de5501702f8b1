"""A vault of release 0.1.0 goes on serving beside today's, which has migrated its database."""

import asyncio
import subprocess
from contextlib import suppress

from caisson_lib.base.errors import CaissonError
from tests.support.vault import HOST
from tests.system.upgrade.releases import RELEASES, source_archive


async def test_limits_revocations_and_the_log_hold_across_both(replicas, tmp_path):
    (source := tmp_path / "release").mkdir()
    archive = source_archive(RELEASES["0.1.0"])
    await asyncio.to_thread(
        subprocess.run,
        ["tar", "-x", "lib", "services/vault"],
        input=archive,
        cwd=source,
        check=True,
    )
    async with replicas.spawn("old", PYTHONPATH=f"{source}/lib:{source}/services/vault") as old:
        for name, budget in (("TURNS", 9), ("RACE", 100), ("TOKEN", None)):
            await old.secret(name, budget=budget)
        await old.grant(secrets=["TURNS", "RACE", "TOKEN"])
        turns, race, use = [await old.use_of(names=[name]) for name in ("TURNS", "RACE", "TOKEN")]
        assert await old.spend(turns) == [None]
        assert await replicas.sql("SELECT FROM migrations HAVING max(version) < 9")

        async with replicas.start("new") as new:
            # Its statements that were prepared before the migration may fail once.
            with suppress(CaissonError):
                await old.secret("UNUSED")

            verdicts = [(await each.spend(turns))[0] for each in [new, new, new, old, old] * 3]
            assert [verdict is None for verdict in verdicts] == [True] * 8 + [False] * 7

            async def spend_often(vault):
                return [(await vault.spend(race))[0] for _ in range(20)].count(None)

            assert sum(await asyncio.gather(*map(spend_often, [old, new] * 4))) == 100

            for user, changer in ((old, new), (new, old)):
                for _ in range(2):
                    await changer.grant()
                    assert await user.spend(use) == await user.spend(use) == [None]
                    await changer.RevokeGrant(sandbox_id="box")
                    assert await user.spend(use) != [None]
                await changer.grant()
                assert await user.spend(use) == await user.spend(use) == [None]
                await changer.RotateSecret(name="TOKEN", value="a-new-value")
                assert await user.spend(use) != [None]
                use = await user.use_of()

            async with old.WatchRights(worker_id="w1") as stream, asyncio.timeout(30):
                await anext(stream)
                await new.RevokeGrant(sandbox_id="box")
                while (await anext(stream)).sandbox_ids != ["box"]:
                    pass

            assert (await new.VerifyAudit()).intact and (await old.VerifyAudit()).intact
            records = await new.records()
            assert records == await old.records()
            assert sum(r.host == HOST and r.secrets == ["RACE"] for r in records) == 160
