import asyncio
import json
import shutil

import pytest

from caisson_host.services.cluster_keys import write_cluster_keys
from caisson_lib.base.errors import CaissonError, Reason
from tests.support.loopback import loopback_cluster
from tests.support.vault import VALUE, refused


def keys_in(replicas):
    return json.loads(replicas.key_file.read_text())["keys"]


async def test_rotation_retires_the_old_key_while_other_replicas_work(vault, other, replicas):
    await vault.secret()
    await vault.grant()
    (old,) = keys_in(replicas)
    assert replicas.key_file.stat().st_mode & 0o777 == 0o600
    names = [f"S{number}" for number in range(8)]
    await asyncio.gather(vault.RotateRootKey(), other.RotateRootKey(), *map(other.secret, names))
    last = await vault.RotateRootKey()
    assert last.rewrapped == 12
    (new,) = keys_in(replicas)
    assert new != old and new not in await replicas.dump()
    await vault.grant(secrets=["TOKEN", *names])
    assert [secret.value for secret in (await other.held()).values()] == [VALUE.encode()] * 9
    assert (await other.VerifyAudit()).intact


@pytest.mark.parametrize("point", ["vault.root_key_added", "vault.root_key_rewrapped"])
async def test_a_rotation_killed_midway_is_finished_at_the_next_start(replicas, point):
    async with replicas.spawn() as vault:
        await vault.secret()
        await vault.grant()
        root = await vault.GetAuthority()
        (replicas.folder / point).touch()
        rotation = asyncio.create_task(vault.RotateRootKey())
        while not (replicas.folder / f"{point}.reached").exists():
            await asyncio.sleep(0.02)
    with pytest.raises((CaissonError, asyncio.CancelledError)):
        await rotation
    new, _ = keys_in(replicas)
    async with replicas.start() as vault:
        assert keys_in(replicas) == [new]
        assert (await vault.held())["TOKEN"].value == VALUE.encode()
        assert await vault.GetAuthority() == root
        assert [record.action for record in await vault.records()].count("root_key.rotate") == 1
        assert (await vault.VerifyAudit()).intact


async def test_the_vault_does_not_start_on_a_missing_or_wrong_key_and_loses_nothing(replicas):
    async with replicas.start() as vault:
        await vault.secret()
        await vault.grant()
    right = replicas.key_file.read_text()
    wrong = json.dumps({"version": 1, "keys": ["00" * 32]})
    for content, cause in [(None, "Cannot read"), ("", "not a root key"), (wrong, "is not in")]:
        replicas.key_file.unlink(missing_ok=True)
        if content is not None:
            replicas.key_file.write_text(content)
        with pytest.raises(SystemExit, match=cause):
            async with replicas.start():
                pass
    replicas.key_file.write_text(right)
    async with replicas.start() as vault:
        assert (await vault.held())["TOKEN"].value == VALUE.encode()


async def test_a_damaged_secret_holds_up_a_rotation_but_not_the_vault(replicas):
    async with replicas.start() as vault:
        await vault.secret()
        await replicas.sql("UPDATE envelopes SET wrapped_key = '' WHERE label = 'secret /TOKEN'")
        with pytest.raises(CaissonError, match="TOKEN was altered"):
            await vault.RotateRootKey()
    async with replicas.start() as vault:
        await vault.secret()
        await vault.RotateRootKey()
    assert len(keys_in(replicas)) == 1


async def test_a_clusters_key_is_rotated_by_handing_out_a_file_and_never_by_one_vault(replicas):
    def hand_out(add_root_key):
        write_cluster_keys(replicas.folder / "keys", 1, add_root_key)
        for name in "ab":
            source, copy = replicas.folder / "keys/vault", replicas.folder / f"keys-{name}"
            shutil.copytree(source, copy, dirs_exist_ok=True)

    def start(name):
        cluster = loopback_cluster(tls_dir=replicas.folder / f"keys-{name}")
        return replicas.start(name, cluster, root_key_file=None)

    async def keys_in_use():
        return {row[0] for row in await replicas.sql("SELECT root_key_id FROM envelopes")}

    hand_out(add_root_key=False)
    async with start("a") as vault:
        await vault.secret()
        await vault.grant()
        (old,) = await keys_in_use()
        with refused(Reason.WRONG_STATE, "--add-root-key"):
            await vault.RotateRootKey()
        hand_out(add_root_key=True)
        async with start("b") as restarted:
            await vault.secret("LATER")
            await vault.grant(secrets=["TOKEN", "LATER"])
            (new,) = await keys_in_use()
            assert new != old
            for each in (vault, restarted):
                assert [s.value for s in (await each.held()).values()] == [VALUE.encode()] * 2
