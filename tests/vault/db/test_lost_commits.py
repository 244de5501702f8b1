"""The database loses its last commits, as in a failover to a standby that was behind."""

import pytest

from caisson_vault import main

TABLES = ("audit_ends", "audit", "audit_pending", "audit_writers", "meters")


@pytest.fixture(autouse=True)
def only_readers_chain(monkeypatch):
    monkeypatch.setattr(main, "FLUSH_SECONDS", 3600)


async def test_a_vault_that_was_idle_meanwhile_refuses_a_secret_that_was_revoked_since(
    vault, other, replicas
):
    await vault.secret()
    await vault.grant()
    use = await vault.use_of()
    for table in TABLES:
        await replicas.sql(f"CREATE TABLE saved_{table} AS TABLE {table}")
    await other.SetScope(scope="lost")
    assert await vault.spend(use) == [None]
    for table in TABLES:
        await replicas.sql(f"TRUNCATE {table}")
        await replicas.sql(f"INSERT INTO {table} OVERRIDING SYSTEM VALUE TABLE saved_{table}")

    await other.DeleteSecret(name="TOKEN")
    assert await vault.spend(use) != [None]
