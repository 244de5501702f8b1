import asyncio
import ssl
from contextlib import suppress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from caisson_lib.base.errors import CaissonError, Reason
from tests.support.policies import policy
from tests.support.vault import HOST, refused


async def next_change(stream):
    async for message in stream:
        if message.scopes or message.sandbox_ids:
            return [*message.scopes, *message.sandbox_ids]
    raise AssertionError("The stream ended.")


async def test_a_ceiling_refuses_new_policies_but_never_a_resume(vault):
    await vault.grant(secrets=[], scope="acme/x", policy=policy("HTTPS://Other.Example./"))
    await vault.SetScope(scope="acme", ceiling=policy("*.example.com", "pypi"))
    resumed = await vault.grant(secrets=[], scope="acme/x", policy=policy("other.example"))
    assert [rule.host for rule in resumed.policy.allow] == ["other.example"]
    for sandbox_id in ("box", "new"):
        with refused(Reason.POLICY_REFUSED, "'evil.example' allows more than .* scope acme"):
            await vault.grant(sandbox_id, [], scope="acme/x", policy=policy(HOST, "evil.example"))
    await vault.grant("new", [], scope="acme/x", policy=policy(HOST, "pypi"))
    await vault.grant("free", [], scope="acme2", policy=policy("*"))

    await vault.SetScope(scope="acme/x", ceiling={})
    await vault.SetScope(scope="acme/x", limits=[{"budget": 1}])
    rights = await vault.GetRights(sandbox_id="box", worker_id="w1", scope="acme/x")
    assert [(c.scope, len(c.policy.allow)) for c in rights.ceilings] == [("acme/x", 0), ("acme", 2)]
    await vault.SetScope(scope="acme/x", clear_ceiling=True)
    assert len((await vault.GetRights(scope="acme/x")).ceilings) == 1


async def test_rules_over_a_tightened_ceiling_block_no_other_change(vault):
    await vault.grant(secrets=[], scope="acme", policy=policy("a.example", "b.example"))
    await vault.SetScope(scope="acme", ceiling=policy(HOST))
    await vault.grant(secrets=[], scope="acme", policy=policy("a.example", "b.example", HOST))
    await vault.grant(secrets=[], scope="acme", policy=policy("a.example", HOST))
    with refused(Reason.POLICY_REFUSED, "'b.example' allows more than"):
        await vault.grant(secrets=[], scope="acme", policy=policy("a.example", "b.example"))


async def test_a_gateway_hears_of_changes_made_on_another_replica(vault, other):
    async with vault.WatchRights(worker_id="w1") as stream:
        assert await next_change(stream) == [""]
        await other.SetScope(scope="acme/x", ceiling=policy(HOST))
        assert await next_change(stream) == ["acme/x"]
        await other.secret(scope="acme")
        assert await next_change(stream) == ["acme"]
        for sandbox_id, worker_id in (("elsewhere", "w2"), ("box", "w1")):
            await other.grant(sandbox_id, scope="acme", worker_id=worker_id)
            await other.grant(sandbox_id, scope="acme", worker_id="w3")
        assert await next_change(stream) == ["box"]
        await other.grant(scope="acme")
        assert await next_change(stream) == ["box"]
        await other.RevokeGrant(sandbox_id="box")
        assert await next_change(stream) == ["box"]
        await other.DeleteSecret(name="TOKEN", scope="acme")
        assert await next_change(stream) == ["acme"]
        assert (await anext(stream)).ByteSize() == 0


async def test_a_database_crash_fails_the_watch_and_loses_no_use(vault, postgres):
    await vault.secret(budget=3)
    await vault.grant()
    use = await vault.use_of()
    async with vault.WatchRights(worker_id="w1") as stream:
        await next_change(stream)
        assert await vault.spend(use, use) == [None, None]
        postgres.kill()
        try:
            with refused(Reason.UNAVAILABLE):
                await next_change(stream)
            with refused(Reason.UNAVAILABLE):
                await vault.spend(use)
        finally:
            await asyncio.to_thread(postgres.start)
    while True:
        with suppress(CaissonError):
            async with vault.WatchRights(worker_id="w1") as stream:
                assert await next_change(stream) == [""]
                break
    assert (await vault.spend(use, use)).count(None) == 1
    assert (await vault.VerifyAudit()).intact


def leaf_for(name, issuer, issuer_key):
    key = ec.generate_private_key(ec.SECP256R1())
    identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    certificate = (
        x509.CertificateBuilder(issuer.subject, x509.Name([]), key.public_key(), 1)
        .not_valid_before(issuer.not_valid_before_utc)
        .not_valid_after(issuer.not_valid_after_utc)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=True)
        .add_extension(identifier, critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(pem, *plain) + certificate.public_bytes(pem)


async def test_a_strict_client_trusts_leaves_under_any_replicas_intermediate(
    vault, other, tmp_path
):
    key = ec.generate_private_key(ec.SECP256R1())
    public = key.public_key().public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    issued = await other.IssueIntermediate(worker_id="w1", public_key=public)
    intermediate = x509.load_pem_x509_certificate(issued.certificate_pem)
    assert (
        intermediate.extensions.get_extension_for_class(x509.BasicConstraints).value.path_length
        == 0
    )
    assert (intermediate.not_valid_after_utc - intermediate.not_valid_before_utc).days == 8

    (tmp_path / "chain.pem").write_bytes(leaf_for(HOST, intermediate, key) + issued.certificate_pem)
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(tmp_path / "chain.pem")
    trusting = ssl.create_default_context(cadata=(await vault.GetAuthority()).root_pem.decode())
    trusting.verify_flags |= ssl.VERIFY_X509_STRICT
    async with await asyncio.start_server(
        lambda _, w: w.close(), "127.0.0.1", ssl=serving
    ) as server:
        address = server.sockets[0].getsockname()
        _, writer = await asyncio.open_connection(*address, ssl=trusting, server_hostname=HOST)
        assert writer.get_extra_info("peercert")["subjectAltName"] == (("DNS", HOST),)
        writer.close()
    with refused(Reason.INVALID_ARGUMENT, "P-256"):
        await vault.IssueIntermediate(public_key=b"nonsense")
