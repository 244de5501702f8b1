"""Secrets, scopes, keys, the audit log and policy advice, as a user meets them."""

import json
import subprocess
import uuid

import pytest

from caisson import AsyncClient, Client, Limit, Policy, Rule, Sandbox, errors

VALUE = "ghp_never-to-be-shown"


@pytest.fixture
def scope(installation):
    return Client.default().scopes.create(f"t{uuid.uuid4().hex[:8]}").path


def failure(installation, *arguments, **options):
    result = installation.cli(*arguments, check=False, **options)
    assert result.returncode and not result.stdout and "Traceback" not in result.stderr
    return result.stderr


def test_a_secret_is_set_rotated_and_revoked_and_never_shown(installation, scope):
    cli, where = installation.cli, ("--scope", scope)
    binding = ("--host", "https://API.example.com/", "--method", "get,post", "--path", "/v1/")
    limits = ("--rate", "10/minute", "--budget", "0")
    results = [cli("secret", "set", "TOKEN", *binding, *limits, *where, input=f"{VALUE}\n")]
    results.append(cli("secret", "rotate", "TOKEN", *where, input=f"{VALUE}-2"))
    results.append(cli("secret", "ls", *where))
    assert results[-1].stdout.split()[6:] == [
        "TOKEN",
        scope,
        "api.example.com",
        "10/min",
        "0/0",
        "-",
    ]
    results.append(cli("secret", "inspect", "TOKEN", "--json", *where))
    found = json.loads(results[-1].stdout)
    assert (found["version"], found["binding"]["methods"]) == (2, ["GET", "POST"])

    for words in (["TOKEN", VALUE], [f"TOKEN={VALUE}"]):
        message = failure(installation, "secret", "set", *words, "--host", "a.test", input="")
        assert "stdin" in message and VALUE not in message

    cli("secret", "rotate-root-key")
    cli("secret", "revoke", "TOKEN", *where)
    assert "has no secret TOKEN" in failure(installation, "secret", "inspect", "TOKEN", *where)
    results.append(cli("audit", *where))
    actions = [line.split()[4] for line in results[-1].stdout.splitlines()]
    assert actions == ["scope.create", "secret.set", "secret.rotate", "secret.revoke"]
    found = cli("audit", "--search", "SECRET.R", "--kind", "Admin", "--since", "1h", *where).stdout
    assert [line.split()[4] for line in found.splitlines()] == ["secret.revoke", "secret.rotate"]
    assert len(list(Client.default().audit.search("secret.", scope=scope, limit=2))) == 2
    assert "Choose from allowed" in failure(installation, "audit", "--outcome", "refused")
    assert "intact" in cli("audit", "--verify").stdout
    shown = [result.stdout + result.stderr for result in results]
    assert VALUE not in "".join([*shown, installation.log("api"), installation.log("vault")])


async def test_a_kind_and_its_options_are_kept_and_shown(installation, scope):
    cli, where = installation.cli, ("--scope", scope)
    store = ("secret", "set", "CRM", "--host", "a.test", "--kind", "oauth-client", *where)
    options = ("--option", "token_url=https://login.test/t?p=1", "--option", "client_id=me")
    assert "option token_url" in failure(installation, *store, input=VALUE)
    assert "NAME=VALUE" in failure(installation, *store, "--option", "me", input=VALUE)
    cli(*store, *options, "--in-query", "key", "--allow-guest-credentials", input=VALUE)
    cli("secret", "rotate", "CRM", *where, input=json.dumps({"client_secret": VALUE}, indent=2))
    shown = " ".join(cli("secret", "inspect", "CRM", *where).stdout.split())
    assert "guest credentials allowed kind oauth-client" in shown and "in query key" in shown
    assert "client_id=me token_url=https://login.test/t?p=1" in shown
    logged = cli("audit", *where).stdout
    assert "token_url=https://login.test/t?p=1" in logged and VALUE not in shown + logged
    async with AsyncClient() as client:
        bot = await client.secrets.set("BOT", VALUE, hosts="a.test", in_path="/bot{}", scope=scope)
    assert (bot.binding.in_path, bot.binding.allow_guest_credentials) == (["/bot{}"], False)


def test_a_tenant_uses_and_lists_only_the_secrets_that_are_shared_with_it(installation, scope):
    cli, where, root = installation.cli, ("--scope", scope), Client.default()
    below = root.scopes.create(f"{scope}/below").path
    cli("secret", "set", "TOKEN", "--host", "a.test", *where, input=VALUE)
    with Client(api_key=root.keys.create(scope=below).token) as tenant:
        with pytest.raises(errors.NotFoundError, match="caisson secret share TOKEN"):
            Sandbox.create(client=tenant, secrets=["TOKEN"])
        assert tenant.secrets.list() == []
        cli("secret", "share", "TOKEN", *where)
        cli("secret", "set", "TOKEN", "--host", "a.test", *where, input=f"{VALUE}-2")
        assert [(each.name, each.inherited) for each in tenant.secrets.list()] == [("TOKEN", True)]
        cli("secret", "unshare", "TOKEN", *where)
        assert tenant.secrets.list() == []


def test_a_tenant_lives_under_its_scopes_ceiling(installation, scope, tmp_path):
    cli = installation.cli
    (tmp_path / "ceiling.toml").write_text('allow = ["pypi", "*.example.com"]')
    cli("scope", "set", scope, "--policy", str(tmp_path / "ceiling.toml"), "--budget", "100")
    cli("scope", "set", scope, "--rate", "5/s", "--secret", "TOKEN", "--per-sandbox")
    token = cli("key", "create", "ci", "--scope", scope, "--role", "admin").stdout.strip()
    tenant = {"env": {"CAISSON_API_KEY": token}}

    listing = cli("scope", "ls", **tenant).stdout
    assert "pypi,*.example.com" in listing and "0/100" in listing and "per sandbox" in listing
    assert '"*.example.com",' in cli("scope", "inspect", **tenant).stdout
    assert "its own scope" in failure(installation, "scope", "rm", scope, **tenant)
    assert f"ceiling of scope {scope}" in failure(installation, "create", "--allow", "*", **tenant)
    explain = ("policy", "explain", "--allow", "*", "--exit-code")
    assert "allowed" in cli(*explain, "https://a.example.com/x", **tenant).stdout
    denied = cli(*explain, "-X", "POST", "pypi.org", check=False, **tenant)
    assert denied.returncode == 3 and "pypi.org GET,HEAD" in denied.stdout

    (key,) = json.loads(cli("key", "ls", "--json", **tenant).stdout)
    cli("key", "revoke", key["id"])
    assert "revoked" in cli("key", "ls", "--scope", scope).stdout
    assert "revoked" in failure(installation, "key", "ls", **tenant)


async def test_the_sdk_and_roles(installation, scope):
    async with AsyncClient() as client:
        ceiling = Policy(allow=[Rule(host="a.test")])
        limits = [Limit(secret="TOKEN", budget=5)]
        made = await client.scopes.set(scope, ceiling=ceiling, rate="1/s", limits=limits)
        assert (made.ceiling, made.limits) == (ceiling, [Limit(rate="1/s"), *limits])
        secret = await client.secrets.set("TOKEN", VALUE, hosts="a.test", scope=scope)
        issued = await client.keys.create(scope=scope, expires_in="1h")
        with pytest.raises(errors.InvalidArgumentError, match="at once"):
            await client.keys.create(expires_in=0)
    assert issued.key.expire_time and issued.token not in repr(issued)
    with Client(api_key=issued.token.replace("caisson_", "e2b_")) as user:
        assert user.secrets.list() == [secret]
        assert user.policies.explain("a.test", allow="a.test", secrets="TOKEN").secrets[0].usable
        for forbidden in (
            user.keys.create,
            user.audit.verify,
            lambda: user.secrets.delete("TOKEN"),
        ):
            with pytest.raises(errors.PermissionDeniedError):
                forbidden()


def test_following_the_log_survives_a_restart_of_the_vault(installation, scope):
    scopes = Client.default().scopes
    scopes.create(f"{scope}/first")
    argv = installation.argv("audit", "--follow", "--last", "1", "--json", "--scope", scope)
    with subprocess.Popen(argv, env=installation.env, stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["subject"] == f"{scope}/first"
            installation.kill("vault")
            scopes.create(f"{scope}/second")
            assert json.loads(follower.stdout.readline())["subject"] == f"{scope}/second"
        finally:
            follower.kill()
    installation.wait_ready()


def test_a_closed_sandbox_yields_the_policy_that_it_needs(installation, scope, tmp_path):
    cli = installation.cli
    Client.default().secrets.set("TOKEN", VALUE, hosts=["wanted.test"], scope=scope)
    with Sandbox.create(scope=scope, secrets=["TOKEN"]) as box:
        assert box.run("echo $TOKEN").stdout.startswith("caisson_placeholder_")
        assert not box.run("getent hosts wanted.test").ok
        records = Client.default().audit.records(box.id, follow=True)
        assert next(r for r in records if r.host == "wanted.test").outcome == "denied"
        records.close()
        assert "denied   dns wanted.test" in cli("audit", box.id).stdout
        assert "denied" in cli("policy", "explain", box.id, "https://wanted.test").stdout

        (tmp_path / "policy.toml").write_text(cli("policy", "suggest", box.id).stdout)
        box.set_policy(policy=tmp_path / "policy.toml")
        assert box.run("getent hosts wanted.test").ok
        answer = json.loads(cli("policy", "explain", box.id, "wanted.test", "--json").stdout)
        assert answer["rule"] == "wanted.test" and answer["secrets"][0]["usable"]
    for command in (["audit"], ["policy", "suggest"]):
        assert "sandbox_not_found" in failure(installation, *command, "nosuchsandbox")
