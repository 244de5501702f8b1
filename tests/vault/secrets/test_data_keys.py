"""Tenants' data keys, and the copies of the root key that wraps them."""

import asyncio
import json

import click
import pytest

from caisson_host.services.root_key import (
    check_copy,
    require_root_key,
    root_key_finding,
    write_copy,
)
from caisson_lib.base.errors import Reason
from caisson_lib.base.home import Home
from caisson_lib.model.key_ids import key_id
from caisson_lib.settings import Settings
from caisson_proto.api.v1.route_pb2 import ROLE_USE
from tests.support.vault import refused

OWNERS = {"acme": b"a" * 8, "acme2": b"b" * 8}


async def make(vault, tenant, version=1):
    await vault.MakeDataKey(tenant=tenant, key_id=key_id(OWNERS[tenant], version))
    return await get(vault, tenant, version)


async def get(vault, tenant, version=1):
    return (await vault.GetDataKey(tenant=tenant, key_id=key_id(OWNERS[tenant], version))).secret


async def test_a_data_key_is_made_once_wrapped_and_outlives_the_root_key(vault, other, replicas):
    first, again = await asyncio.gather(make(vault, "acme"), make(other, "acme"))
    second = await make(vault, "acme", 2)
    assert first == again != second and len(first) == 32
    assert first.hex() not in await replicas.dump()
    with refused(Reason.INTERNAL):
        await vault.GetDataKey(tenant="acme2", key_id=key_id(OWNERS["acme"], 1))
    rotation = await vault.RotateRootKey()
    used = await replicas.sql("SELECT DISTINCT root_key_id FROM envelopes")
    assert [row[0] for row in used] == [rotation.root_key_id]
    async with replicas.start("fresh") as fresh:
        assert [await get(fresh, "acme", version) for version in (1, 2)] == [first, second]


async def test_erasing_a_tenant_ends_its_data_keys_secrets_and_api_keys(vault, replicas):
    tokens = {}
    for tenant in OWNERS:
        for version in (1, 2):
            await make(vault, tenant, version)
        await vault.secret(scope=f"{tenant}/team")
        tokens[tenant] = (await vault.CreateKey(scope=f"{tenant}/team", role=ROLE_USE)).token
    for owner in (b"", OWNERS["acme"], OWNERS["acme"]):
        await vault.EraseTenant(tenant="acme", owner=owner)
    with refused(Reason.NOT_FOUND):
        await get(vault, "acme", 2)
    with refused(Reason.UNAUTHENTICATED, "revoked"):
        await vault.Authenticate(key=tokens["acme"])
    labels = await replicas.sql("SELECT label FROM envelopes WHERE label ~ '^(data key|secret)'")
    kept = {f"data key {OWNERS['acme2'].hex()} {version}" for version in (1, 2)}
    assert {row[0] for row in labels} == {*kept, "secret acme2/team/TOKEN"}
    await vault.Authenticate(key=tokens["acme2"])
    erasures = [
        record.reason for record in await vault.records() if record.action == "tenant.erase"
    ]
    assert erasures[1] == "data key versions 2, secrets 0, API keys 0"
    assert (await vault.VerifyAudit()).intact


async def test_doctor_asks_for_a_copy_of_each_root_key_and_misses_a_lost_one(vault, replicas):
    own = {"root_key_file": replicas.key_file}
    settings = Settings(home=vault.home, database_url=replicas.database_url, vault=own)
    first, second = replicas.folder / "first.json", replicas.folder / "second.json"

    async def status():
        return (await asyncio.to_thread(root_key_finding, settings)).status

    with pytest.raises(click.ClickException, match="vault's own file"):
        await check_copy(settings, replicas.key_file)
    for copy in (first, second):
        assert await status() == "warning"
        write_copy(settings, copy)
        await check_copy(settings, copy)
        assert await status() == "ok" and copy.stat().st_mode & 0o777 == 0o600
        await vault.RotateRootKey()
    with pytest.raises(click.ClickException, match="does not open this database"):
        await check_copy(settings, second)
    with pytest.raises(click.ClickException, match="earlier backups may need"):
        write_copy(settings, second)
    assert await status() == "warning"
    replicas.key_file.write_text(json.dumps({"version": 1, "keys": ["00" * 32]}))
    assert await status() == "failed"
    replicas.key_file.unlink()
    assert await status() == "failed"


def test_no_root_key_is_made_beside_a_store_that_has_data(tmp_path):
    settings, objects = Settings(home=Home(tmp_path)), tmp_path / "store/v1/objects"
    objects.mkdir(parents=True)
    require_root_key(settings)
    (objects / "snapshot").touch()
    with pytest.raises(click.ClickException, match="root key is missing"):
        require_root_key(settings)
    assert root_key_finding(settings).status == "failed"
