from caisson_lib.base.errors import Reason
from caisson_proto.vault.v1.gateway_pb2 import REFUSAL_KIND_REVOKED
from tests.support.policies import policy
from tests.support.vault import HOST, VALUE, refused


async def names(vault, **fields):
    return [(s.scope, s.name) for s in (await vault.ListSecrets(**fields)).secrets]


async def test_a_secret_is_for_its_own_scope_until_it_is_shared(vault):
    tenant = vault.admin_of("acme")
    await vault.secret()
    await vault.grant("own")
    with refused(Reason.NOT_FOUND, "caisson secret share TOKEN"):
        await vault.grant(scope="acme")
    with refused(Reason.NOT_FOUND):
        await tenant.GetSecret(name="TOKEN")
    ask = {"url": HOST, "policy": policy(HOST), "secrets": ["TOKEN"]}
    assert (await tenant.ExplainPolicy(**ask)).secrets[0].missing
    assert await names(tenant) == []

    await vault.ShareSecret(name="TOKEN", shared=True)
    await vault.grant(scope="acme")
    assert (await vault.held())["TOKEN"].value == VALUE.encode()
    assert (await tenant.ExplainPolicy(**ask)).secrets[0].usable
    assert await names(tenant) == [("", "TOKEN")]


async def test_a_namesake_that_is_not_shared_is_passed_over(vault):
    await vault.secret(shared=True)
    await vault.secret(value="acmes-own-value", scope="acme")
    await vault.grant("at", scope="acme")
    await vault.grant("below", scope="acme/ci")
    assert (await vault.held("at"))["TOKEN"].value == b"acmes-own-value"
    assert (await vault.held("below"))["TOKEN"].value == VALUE.encode()


async def test_a_new_value_leaves_sharing_as_it_is(vault):
    await vault.secret(shared=True)
    assert (await vault.secret(value="second-value")).shared
    assert (await vault.RotateSecret(name="TOKEN", value="third-value")).secret.shared
    assert not (await vault.secret(shared=False)).shared
    assert not (await vault.secret()).shared


async def test_unsharing_takes_a_secret_from_the_sandboxes_below_and_their_forks(vault):
    await vault.secret(shared=True)
    await vault.grant("own")
    await vault.grant(scope="acme")
    use = await vault.use_of()
    assert await vault.spend(use) == [None]

    await vault.ShareSecret(name="TOKEN", shared=False)
    assert (await vault.spend(use))[0].kind == REFUSAL_KIND_REVOKED
    await vault.grant("fork", scope="acme", parent_id="box")
    assert await vault.held() == await vault.held("fork") == {}
    assert await vault.spend(await vault.use_of("own")) == [None]

    await vault.DeleteSecret(name="TOKEN")
    await vault.secret()
    assert await vault.held() == {}
    await vault.ShareSecret(name="TOKEN", shared=True)
    assert await vault.spend(await vault.use_of()) == [None]


async def test_a_tenant_sees_where_a_shared_secret_goes_and_cannot_change_it(vault):
    binding = {"hosts": [HOST], "paths": ["/v1"], "header": "X-Account: 1234 {}"}
    await vault.secret(shared=True, binding=binding, rate="9/min", budget=50)
    await vault.secret("OWN", scope="acme")
    await vault.grant(scope="other")
    await vault.spend(await vault.use_of())
    tenant = vault.admin_of("acme")
    first = await tenant.ListSecrets(page_size=1)
    (seen,) = first.secrets
    assert await names(tenant, page_token=first.next_page_token) == [("acme", "OWN")]
    assert seen == (await tenant.GetSecret(name="TOKEN")).secret
    assert {field.name for field, _ in [*seen.ListFields(), *seen.binding.ListFields()]} == {
        *("name", "binding", "hosts", "paths", "create_time", "update_time", "shared", "inherited")
    }
    assert await names(vault, scope="acme") == [("acme", "OWN")]
    for scope, reason in [("", Reason.NOT_FOUND), ("/", Reason.PERMISSION_DENIED)]:
        for change in (tenant.ShareSecret, tenant.DeleteSecret):
            with refused(reason):
                await change(name="TOKEN", scope=scope)


async def test_an_edit_fails_if_the_secret_was_changed_or_revoked_meanwhile(vault):
    first = await vault.secret()
    second = await vault.secret(etag=first.etag)
    with refused(Reason.WRONG_STATE, "has changed"):
        await vault.secret(etag=first.etag)
    await vault.DeleteSecret(name="TOKEN")
    with refused(Reason.NOT_FOUND, "revoked"):
        await vault.secret(etag=second.etag)
    assert await names(vault) == []
    assert (await vault.secret()).version == first.version
    with refused(Reason.WRONG_STATE):
        await vault.secret(etag=first.etag)


async def test_a_limit_on_a_bad_name_is_told_the_format(vault):
    with refused(Reason.INVALID_ARGUMENT, "letters, digits and '_'"):
        await vault.SetScope(limits=[{"secret": "my-token", "budget": 1}])
