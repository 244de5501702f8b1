from caisson_lib.base.errors import Reason
from caisson_proto.api.v1.secret_pb2 import Binding
from caisson_proto.vault.v1.gateway_pb2 import REFUSAL_KIND_REVOKED, REFUSAL_KIND_STALE
from tests.support.policies import policy
from tests.support.vault import HOST, VALUE, refused


async def test_a_value_reaches_only_the_worker_of_a_sandbox_granted_it(vault, replicas):
    secret = await vault.secret(value=f"{VALUE}\r\n")
    grant = await vault.grant()
    await vault.grant("bare", secrets=[])
    assert (await vault.held())["TOKEN"].value == VALUE.encode()
    use = await vault.use_of()
    assert await vault.spend(use) == [None]

    assert not await vault.held(worker_id="w2")
    assert (await vault.spend(use, worker_id="w2"))[0].kind == REFUSAL_KIND_REVOKED
    assert not await vault.held("bare")
    use["record"].sandbox_id = "bare"
    assert (await vault.spend(use))[0].kind == REFUSAL_KIND_REVOKED
    await vault.grant(worker_id="")
    assert not await vault.held() and not await vault.held(worker_id="")

    shown = [secret, grant, await vault.ListSecrets(), await vault.records(), await replicas.dump()]
    for text in map(str, shown):
        assert "TOKEN" in text
        assert VALUE not in text and VALUE.encode().hex() not in text


async def test_the_nearest_secret_wins_and_a_revoked_one_has_no_fallback(vault):
    for scope in ("", "acme", "acme/sales"):
        await vault.secret(value=f"of-{scope}", scope=scope, shared=True)
    await vault.grant(scope="acme/research/alice")
    held = (await vault.held())["TOKEN"]
    assert (held.value, held.scope_depth) == (b"of-acme", 1)

    await vault.DeleteSecret(name="TOKEN", scope="acme")
    await vault.grant(scope="acme/research/alice", worker_id="w2")
    assert not await vault.held(worker_id="w2")
    await vault.secret(value="again", scope="acme", shared=True)
    assert (await vault.held(worker_id="w2"))["TOKEN"].value == b"again"

    await vault.secret("SALES", scope="acme/sales")
    with refused(Reason.NOT_FOUND, "caisson secret set SALES"):
        await vault.grant("other", ["SALES"], scope="acme")


async def test_a_tenant_sees_the_refused_use_of_a_sandboxs_only_secret(vault):
    await vault.secret(scope="acme")
    await vault.grant(scope="acme")
    use = await vault.use_of()
    await vault.DeleteSecret(name="TOKEN", scope="acme")
    assert (await vault.spend(use))[0].kind == REFUSAL_KIND_REVOKED
    last = (await vault.admin_of("acme").records(sandbox_id="box"))[-1]
    assert last.scope == "acme" and "TOKEN was revoked" in last.reason


async def test_placeholders_differ_by_sandbox_and_survive_resume_and_fork(vault):
    await vault.secret()
    await vault.secret("SECOND")
    first = (await vault.grant(secrets=["TOKEN", "SECOND"])).placeholders
    assert (await vault.grant("stranger")).placeholders["TOKEN"] not in first.values()
    moved = await vault.grant(secrets=["SECOND", "TOKEN"], worker_id="w2", policy=policy("pypi"))
    assert moved.placeholders == first
    fork = await vault.grant("fork", inherited_placeholders=first)
    assert dict(fork.placeholders) == {"TOKEN": first["TOKEN"]}
    assert (await vault.grant("fork")).placeholders == fork.placeholders
    odd = await vault.grant("odd", inherited_placeholders={"TOKEN": "Bearer"})
    assert odd.placeholders["TOKEN"].startswith("caisson_placeholder_")


async def test_a_fork_holds_the_very_secrets_that_its_parent_does(vault):
    names = ["TOKEN", "REVOKED"]
    for name in names:
        for scope in ("", "acme"):
            await vault.secret(name, value=f"of-{scope}", scope=scope, shared=True)
    await vault.grant(secrets=names, scope="acme/x")
    await vault.DeleteSecret(name="REVOKED", scope="acme")
    await vault.secret(value="nearer", scope="acme/x")
    await vault.SetScope(scope="acme", ceiling=policy("pypi"))

    await vault.grant("fork", names, scope="acme/x", parent_id="box")
    held = await vault.held("fork")
    assert {name: secret.value for name, secret in held.items()} == {"TOKEN": b"of-acme"}
    await vault.grant("stranger", scope="other", parent_id="box")
    assert (await vault.held("stranger"))["TOKEN"].value == b"of-"


async def test_a_change_on_one_replica_binds_the_very_next_use_on_another(vault, other):
    await vault.secret()
    await vault.grant()
    old = await vault.use_of()
    assert await vault.spend(old) == [None]

    rotated = (await other.RotateSecret(name="TOKEN", value="new-value")).secret
    assert (rotated.version, rotated.uses, rotated.binding.hosts) == (2, 1, [HOST])
    assert (await vault.spend(old))[0].kind == REFUSAL_KIND_STALE
    assert (await vault.held())["TOKEN"].value == b"new-value"
    new = await vault.use_of()
    assert await vault.spend(new) == [None]

    await other.RotateSecret(name="TOKEN", value="newer-value")
    newer = await vault.use_of()
    assert await vault.spend(newer) == [None]

    await other.DeleteSecret(name="TOKEN")
    assert (await vault.spend(newer))[0].kind == REFUSAL_KIND_REVOKED
    await other.secret()
    newest = await vault.use_of()
    assert (await vault.spend(newer))[0].kind == REFUSAL_KIND_STALE
    await other.RevokeGrant(sandbox_id="box")
    await other.RevokeGrant(sandbox_id="box")
    assert (await vault.spend(newest))[0].kind == REFUSAL_KIND_REVOKED


async def test_an_edit_to_the_database_cannot_send_a_value_elsewhere(vault, replicas):
    for name in ("REBOUND", "SWAPPED", "SOUND"):
        await vault.secret(name)
    await vault.secret("THEIRS", scope="other")
    await vault.grant(secrets=["REBOUND", "SWAPPED", "SOUND"])
    assert len(await vault.held()) == 3
    evil = Binding(hosts=["evil.example"]).SerializeToString()
    await replicas.sql("UPDATE secrets SET binding = $1 WHERE name = 'REBOUND'", evil)
    await replicas.sql("UPDATE secrets SET label = 'secret other/THEIRS' WHERE name = 'SWAPPED'")
    assert list(await vault.held()) == ["SOUND"]
    with refused(Reason.INTERNAL, "altered"):
        await vault.RotateSecret(name="REBOUND", value="new-value")


async def test_secrets_are_confined_to_the_callers_scope_and_paged(vault):
    for scope, name in [
        ("", "ROOT"),
        ("acme", "B"),
        ("acme", "A"),
        ("acme/x", "A"),
        ("acme2", "A"),
    ]:
        await vault.secret(name, scope=scope)
    tenant = vault.admin_of("acme")
    first = await tenant.ListSecrets(page_size=2)
    second = await tenant.ListSecrets(page_token=first.next_page_token)
    listed = [(secret.scope, secret.name) for secret in (*first.secrets, *second.secrets)]
    assert listed == [("acme", "A"), ("acme", "B"), ("acme/x", "A")]
    for call, extra in [("GetSecret", {}), ("DeleteSecret", {}), ("RotateSecret", {"value": "x"})]:
        with refused(Reason.NOT_FOUND):
            await getattr(tenant, call)(name="ROOT", **extra)
        with refused(Reason.PERMISSION_DENIED):
            await getattr(tenant, call)(name="ROOT", scope="/", **extra)
    with refused(Reason.PERMISSION_DENIED):
        await tenant.secret(scope="acme2")
    with refused(Reason.PERMISSION_DENIED):
        await tenant.RotateRootKey()


async def test_bad_input_is_refused_without_repeating_a_value(vault):
    await vault.secret()
    for fields, cause in [
        ({"name": f"TOKEN={VALUE}"}, "environment variable"),
        ({"value": f"{VALUE}\nX-Other: 1"}, "line break"),
        ({"value": " \n"}, "empty"),
        ({"value": VALUE * 1000}, "longer"),
        ({"rate": "ten a minute"}, "10/min"),
        ({"binding": {}}, "needs a host"),
        ({"binding": {"hosts": [f"https://x:{VALUE}@{HOST}"]}}, "password"),
        ({"binding": {"hosts": [HOST], "header": f"Authorization: {VALUE}"}}, "where the value"),
    ]:
        with refused(Reason.INVALID_ARGUMENT, cause) as caught:
            await vault.secret(**fields)
        assert VALUE not in caught.value.message
    assert (await vault.GetSecret(name="TOKEN")).secret.version == 1
