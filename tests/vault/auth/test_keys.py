import re

from caisson_lib.base.errors import Reason
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN, ROLE_USE
from tests.support.vault import refused


async def test_a_key_works_in_both_spellings_and_only_its_hash_is_stored(vault, replicas):
    token = (await vault.IssueRootKey()).key
    assert re.fullmatch("caisson_[0-9a-f]{40}", token)
    digits = token.removeprefix("caisson_")
    for spelling in (token, f"e2b_{digits}", f" {token}\n"):
        caller = (await vault.Authenticate(key=spelling)).caller
        assert (caller.scope, caller.role) == ("", ROLE_ADMIN)
    for wrong in ("", digits, token[:-1], "caisson_" + "0" * 40, "caisson_\0"):
        with refused(Reason.UNAUTHENTICATED):
            await vault.Authenticate(key=wrong)
    dump = await replicas.dump()
    assert caller.key_id in dump
    assert digits not in dump and digits.encode().hex() not in dump


async def test_a_key_ends_when_revoked_or_expired_and_leaves_no_heir(vault, replicas):
    first = await vault.CreateKey(scope="Acme/", role=ROLE_ADMIN, expires_in_seconds=3600)
    admin = vault.admin_of("acme", first.key.id)
    heir = await admin.CreateKey()
    assert (heir.key.scope, heir.key.role) == ("acme", ROLE_USE)
    assert heir.key.expire_time == first.key.expire_time

    await vault.Authenticate(key=heir.token)
    await replicas.sql("UPDATE keys SET expires_at = now() WHERE id = $1", heir.key.id)
    with refused(Reason.UNAUTHENTICATED, "expired"):
        await vault.Authenticate(key=heir.token)

    revoked = await vault.RevokeKey(key_id=first.key.id)
    assert await vault.RevokeKey(key_id=first.key.id) == revoked
    with refused(Reason.UNAUTHENTICATED, "revoked"):
        await vault.Authenticate(key=first.token)
    with refused(Reason.UNAUTHENTICATED, "revoked"):
        await admin.CreateKey()


async def test_keys_are_confined_to_the_callers_scope_and_paged(vault):
    scopes = ["", "a_b", "a_b/x", "axb", "a_bc", "a_b/y"]
    ids = {scope: (await vault.CreateKey(scope=scope)).key.id for scope in scopes}
    tenant = vault.admin_of("a_b")
    first = await tenant.ListKeys(page_size=2)
    second = await tenant.ListKeys(page_size=2, page_token=first.next_page_token)
    assert [key.scope for key in (*first.keys, *second.keys)] == ["a_b/y", "a_b/x", "a_b"]
    assert not second.next_page_token
    for outside in ("/", "a_bc"):
        with refused(Reason.PERMISSION_DENIED):
            await tenant.CreateKey(scope=outside)
        with refused(Reason.NOT_FOUND):
            await tenant.RevokeKey(key_id=ids[outside.strip("/")])
    with refused(Reason.INVALID_ARGUMENT, "page_token"):
        await tenant.ListKeys(page_token="nonsense")


async def test_revoking_a_key_ends_its_descendants_but_not_the_caller(vault):
    async def issue(issuer):
        by = vault.admin_of("acme", issuer.key.id) if issuer else vault
        return await by.CreateKey(scope="acme", role=ROLE_ADMIN)

    async def ended(*keys):
        for each in keys:
            with refused(Reason.UNAUTHENTICATED, "revoked"):
                await vault.Authenticate(key=each.token)
            with refused(Reason.UNAUTHENTICATED, "revoked"):
                await vault.CheckKey(key_id=each.key.id)

    old = await issue(None)
    successor, child = await issue(old), await issue(old)
    successors_child, grandchild = await issue(successor), await issue(child)

    assert not (await vault.RevokeKey(key_id=child.key.id, keep_issued=True)).issued_revoked
    await vault.CheckKey(key_id=grandchild.key.id)
    retired = await vault.admin_of("acme", successor.key.id).RevokeKey(key_id=old.key.id)
    assert retired.issued_revoked == 1
    await ended(old, child, grandchild)
    await vault.CheckKey(key_id=successors_child.key.id)

    # A thief who retired the stolen key in that way is still found through it.
    assert (await vault.RevokeKey(key_id=old.key.id)).issued_revoked == 2
    await ended(successor, successors_child)
    assert sum(record.action == "key.revoke" for record in await vault.records()) == 5
