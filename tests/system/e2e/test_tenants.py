"""Another tenant gets nothing from any RPC or route. The control is the owner's same request."""

import json
import uuid
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import grpc
import pytest

from caisson import Client, Sandbox, errors
from caisson_api.frontends.e2b.app import ROUTES
from caisson_api.frontends.e2b.envd.signatures import FileQuery, signer
from tests.support.tenants import e2b_routes, rpcs
from tests.support.tenants.calls import BY_NAME, Calls
from tests.support.tenants.tenant import Tenant

ABSENT = {"NOT_FOUND", "SANDBOX_NOT_FOUND", "TEMPLATE_NOT_FOUND"}


def each_case(table):
    return [
        pytest.param(name, case, id=f"{name}-{number}")
        for name, cases in table.items()
        for number, case in enumerate(cases)
    ]


@pytest.fixture(scope="module")
def calls(installation):
    with grpc.insecure_channel(installation.grpc_address) as channel:
        yield Calls(installation, channel)


@pytest.fixture(scope="module")
def tenants(installation, calls):
    """The others' scopes would match the owner's as a prefix, in SQL's LIKE, or by their parent."""
    scopes = ("acme-labs/ownersown", "acme", "acme_labs", "acme-labs/other")
    words = ("ownersown", "first", "second", "third")
    made = [Tenant(installation, calls, *each) for each in zip(scopes, words, strict=True)]
    yield made
    for tenant in made:
        tenant.close()


@pytest.fixture
def owner(tenants):
    yield tenants[0]
    tenants[0].cancel_builds()
    tenants[0].tidy()


@pytest.fixture
def strangers(tenants):
    return tenants[1:]


def shown(owner, answer, request):
    """The owner's ids and names in an answer, but for those that the request itself had."""
    return {mark for mark in owner.marks if mark in answer.text and mark not in repr(request)}


def check_control(owner, case, answer, request):
    if case.lacks:
        assert case.lacks in answer.text
    else:
        assert not answer.error, answer.text
    assert not case.filtered or shown(owner, answer, request)
    assert not case.absence or case.absence not in answer.text


def test_every_rpc_and_route_has_a_case():
    assert set(rpcs.CASES) == set(BY_NAME), "add it to tests/support/tenants/rpcs.py"
    assert [name for name, cases in rpcs.CASES.items() if not cases] == ["VerifyAudit"]
    for name, rpc in BY_NAME.items():
        if "scope" in rpc.request.DESCRIPTOR.fields_by_name:
            assert any(case.denied for case in rpcs.CASES[name]), f"{name} needs a `scoped` case"
    keyed = {name: {not case.token for case in cases} for name, cases in e2b_routes.CASES.items()}
    assert keyed == {f"{route.method} {route.path}": {route.keyed} for route in ROUTES}


@pytest.mark.parametrize(("name", "case"), each_case(rpcs.CASES))
def test_an_rpc_gives_a_stranger_nothing(installation, calls, owner, strangers, name, case):
    poke = owner.poke if case.endless else None
    fields = case.fields(owner)
    before = owner.holdings()
    for stranger in strangers:
        for send in (calls.rest, calls.grpc):
            answer = send(stranger.key, name, fields, poke)
            if case.filtered or case.absence:
                assert not answer.error and case.absence in answer.text, answer.text
            elif case.denied:
                assert answer.error == "PERMISSION_DENIED", answer.text
            else:
                assert answer.error in ABSENT, answer.text
            assert not shown(owner, answer, fields)
    assert owner.holdings() == before

    key = installation.api_key if case.for_root else owner.key
    check_control(owner, case, calls.grpc(key, name, fields, poke), fields)
    if not case.costly:
        fields = case.fields(owner)
        check_control(owner, case, calls.rest(key, name, fields, poke), fields)


@pytest.mark.parametrize("name", rpcs.BORROWINGS)
def test_a_strangers_own_record_cannot_borrow_the_owners(calls, owner, strangers, name):
    borrow, stranger = rpcs.BORROWINGS[name], strangers[0]
    fields = borrow(stranger, owner)
    answer = calls.rest(stranger.key, name, fields)
    assert answer.error in ABSENT and not shown(owner, answer, fields), answer.text
    fields = borrow(owner, owner)
    if name == "RollbackSandbox":
        fields["sandbox_id"] = owner.sleeper
    owner.ask(name, **fields)


def test_a_strangers_build_cannot_start_from_the_owners_template(owner, strangers):
    def built_by(tenant):
        build_id = tenant.new_build()["id"]
        tenant.ask("StartBuild", build_id=build_id, recipe={"template": owner.template})
        return tenant.ended(build_id)

    refused = built_by(strangers[0])
    assert refused["state"] == "BUILD_STATE_FAILED" and "no template" in refused["error"].lower()
    assert built_by(owner)["state"] == "BUILD_STATE_READY"


def test_verifying_the_log_counts_only_a_tenants_own_records(owner, strangers):
    def counts():
        return [int(tenant.ask("VerifyAudit")["records"]) for tenant in (owner, *strangers)]

    own, *others = counts()
    owner.new_secret()
    assert counts() == [own + 1, *others]


@pytest.fixture(scope="module")
def bad_tokens(tenants):
    """For each kind: a stranger's key and token, a revoked key's token, and a splice of each."""
    owner, stranger, found = tenants[0], tenants[1], {}
    for kind in ("access", "volume", "upload"):
        doomed = owner.new_key()
        ended = e2b_routes.token_of(owner, kind, doomed["token"])
        owner.ask("RevokeKey", key_id=doomed["key"]["id"])
        own = e2b_routes.token_of(stranger, kind, spare=True)
        subject, _, proof = e2b_routes.token_of(owner, kind).partition("~")
        spliced = f"{subject}~{own.partition('~')[2]}"
        revived = ended.replace(doomed["key"]["id"], proof.rpartition("_")[0])
        found[kind] = [stranger.key, own, spliced, ended, revived]
    return found


@pytest.mark.parametrize(("name", "case"), each_case(e2b_routes.CASES))
def test_an_e2b_route_gives_a_stranger_nothing(owner, strangers, bad_tokens, name, case):
    request = case.request(owner)
    credential = e2b_routes.token_of(owner, case.token) if case.token else owner.key
    answered = case.filtered or case.absence
    expected = {"401", "unauthenticated"} if case.token else {"" if answered else "404"}
    before = owner.holdings()
    for wrong in bad_tokens[case.token] if case.token else [each.key for each in strangers]:
        answer = e2b_routes.send(owner, name, case, request, wrong)
        assert answer.error in expected and case.absence in answer.text, answer.text
        # A revoked key's own id is named to the bearer of its token.
        assert not shown(owner, answer, (request, wrong))
    assert owner.holdings() == before

    answer = e2b_routes.send(owner, name, case, request, credential)
    if name == "POST /volumes":
        owner.marks.add(owner.e2b("GET", f"/volumes/{request[0]['json']['name']}")["volumeID"])
    check_control(owner, case, answer, request)


@pytest.mark.parametrize("ending", ["its own revocation", "its issuer's"])
def test_a_port_and_a_signed_url_open_to_no_stranger_and_close_with_their_key(
    installation, owner, strangers, ending
):
    issuer = owner.new_key(role="ROLE_ADMIN")
    holder = owner.e2b("POST", "/v1/keys", issuer["token"])
    access = owner.e2b("GET", f"/v1/sandboxes/{owner.box}/ports/{owner.port}", holder["token"])
    link = urlsplit(access["link"])
    foreign = strangers[0].ask("GetPortAccess", sandbox_id=strangers[0].box, port=owner.port)

    def visit(query="", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers = {"host": link.netloc, "authorization": "", "cookie": "", **headers}
        return installation.http.get(f"/?{query}", headers=headers)

    def signed(token):
        signature = signer(FileQuery(path=owner.file), "read")(token).decode()
        query = {"path": owner.file, "signature": signature}
        return installation.http.get("/files", params=query, headers={"authorization": ""})

    token = e2b_routes.token_of(owner, "access", holder["token"])
    cookie = visit(link.query).headers["set-cookie"].partition(";")[0]
    installation.http.cookies.clear()

    def statuses():
        replies = visit(caisson_port_token=access["token"]), visit(cookie=cookie), signed(token)
        return [reply.status_code for reply in replies]

    assert statuses() == [200, 200, 200]
    assert visit(caisson_port_token=foreign["token"]).status_code == 403
    assert visit(urlsplit(foreign["link"]).query).status_code == 403
    assert visit(authorization=f"Bearer {strangers[0].key}").status_code == 403
    # It looks for the path in the stranger's own sandbox.
    assert signed(e2b_routes.token_of(strangers[0], "access")).status_code == 404

    revoked = holder if ending == "its own revocation" else issuer
    owner.ask("RevokeKey", key_id=revoked["key"]["id"])
    assert statuses() == [403, 403, 401] and visit(link.query).status_code == 403
    assert signed(e2b_routes.token_of(owner, "access")).status_code == 200


def test_a_tokens_open_stream_ends_with_its_key(installation, owner):
    holder = owner.new_key()
    token = e2b_routes.token_of(owner, "access", holder["token"])
    ticking = {"cmd": "sh", "args": ["-c", "for n in $(seq 120); do echo; sleep 0.5; done"]}
    headers = {"x-access-token": token, "content-type": e2b_routes.STREAM}
    body = e2b_routes.envelopes.encode({"process": ticking})
    with installation.http.stream(
        "POST", "/process.Process/Start", content=body, headers=headers
    ) as reply:
        chunks = reply.iter_bytes()
        assert b'"start"' in next(chunks)
        owner.ask("RevokeKey", key_id=holder["key"]["id"])
        assert b"was revoked" in b"".join(chunks)


def test_quotas_rates_and_usage_from_the_command_line_and_the_sdk(installation):
    cli, scope = installation.cli, f"t{uuid.uuid4().hex[:8]}"
    for path in (scope, f"{scope}/a", f"{scope}/b"):
        Client.default().scopes.create(path)
    cli("scope", "set", scope, "--max-sandboxes", "1", "--max-storage", "1T")
    key = Client.default().keys.create(scope=scope, role="admin").token
    with Client(api_key=key) as client, Sandbox.create(client=client, scope=f"{scope}/a") as box:
        with pytest.raises(errors.QuotaExceededError, match=f"{scope} past its quota of 1 sandb"):
            Sandbox.create(client=client, scope=f"{scope}/b", wait=0)
        with pytest.raises(errors.PermissionDeniedError):
            client.quotas.set(scope, sandboxes=2)
        assert client.quotas.set(f"{scope}/b", memory=0).memory_mib == 0

        usage = client.quotas.usage(since=datetime.now(UTC) - timedelta(days=1))
        assert (usage.quota.sandboxes, usage.quota.storage_mib) == (1, 1 << 20)
        assert (usage.held.sandboxes, usage.held.cpus) == (1, box.info.shape.cpus)
        assert usage.consumed.sandboxes_created == 1 and usage.consumed.cpu_seconds > 0
        rows = [line.split()[:2] for line in cli("usage", "--scope", scope).stdout.splitlines()]
        assert rows[1:] == [[scope, "1/1"], [f"{scope}/a", "1/1"], [f"{scope}/b", "0/1"]]
        past = json.loads(cli("usage", "--scope", scope, "--until", "2d", "--json").stdout)
        assert past[0]["consumed"]["cpu_seconds"] == 0

        cli("scope", "set", scope, "--api-rate", "1 per hour")
        assert "API rate 1/hour" in cli("scope", "inspect", scope).stdout
        client.scopes.get()
        with pytest.raises(errors.RateLimitedError) as refusal:
            box.run("true")
        assert 3000 < refusal.value.retry_after <= 3600
        cli("scope", "rm", scope)
        assert box.run("true").ok and client.quotas.usage().quota.sandboxes is None
