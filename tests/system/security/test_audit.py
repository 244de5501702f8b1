"""The audit log of a real job, and the policy that is suggested from it."""

import json
import secrets
import subprocess

import pytest

from caisson_host.installation import postgres
from caisson_lib.database import database_url
from tests.support.testbed import addresses
from tests.support.testbed.ledger import eventually

VALUE = secrets.token_hex(16)
# Under `*`, TLS with no secret is not decrypted, and guests do not trust the test hosts' own root.
JOB = f"""set -e
    curl -fsS -H "Authorization: Bearer $AUDITED" 'https://api.test/v1/items?search=hunter2'
    curl -fsS --insecure -d note https://notes.test/inbox
    exec 3<>/dev/tcp/db.test/{addresses.DATABASE_PORT}
    head -n 1 <&3"""
OUTPUT = "hello from api.testhello from notes.testthe server speaks first\n"


@pytest.fixture(scope="module")
def box(product):
    """It has run the job, and then been refused twice."""
    product.client.secrets.set("AUDITED", VALUE, hosts=["api.test"])
    with product.sandbox(allow=["*"], deny=["rival.test"], secrets=["AUDITED"]) as box:
        assert box.run(JOB, check=True).stdout == OUTPUT
        box.run("curl https://rival.test/; curl -H 'Host: shop.test' https://api.test/fronted")
        yield box


@pytest.fixture(scope="module")
def records(product, box):
    """As the command line prints them. Only a secret's use is sure to be there at once."""

    def read():
        output = product.cli("audit", box.id, "--json").stdout
        return "blocked" in output and output

    output = eventually(read)
    return [json.loads(line) for line in output.splitlines()]


def matching(records, **wanted):
    return [record for record in records if wanted.items() <= record.items()]


def test_a_use_of_a_secret_is_one_record(records, box):
    (use,) = matching(records, secrets=["AUDITED"], kind="request")
    assert matching([use], outcome="allowed", sandbox_id=box.id, rule="*")
    assert matching([use], method="GET", host="api.test", port=443, path="/v1/items")
    assert use["trace_id"]


def test_other_decisions_are_recorded(records):
    assert matching(records, outcome="allowed", host="notes.test", port=443, protocol="tls")
    assert matching(records, outcome="allowed", host="db.test", port=addresses.DATABASE_PORT)
    assert matching(records, outcome="denied", host="rival.test")
    assert matching(records, outcome="blocked", kind="request")


def test_an_honest_guest_has_no_dropped_packets_on_record(records):
    assert not matching(records, kind="dropped")


def test_no_value_or_query_is_recorded(product, records):
    everything = product.cli("audit", "--json").stdout
    assert "/v1/items" in everything
    assert "secret.set" in everything
    assert VALUE not in everything
    assert "hunter2" not in everything


def test_follow_shows_a_request_made_later(product, box):
    installation = product.installation
    follow = installation.argv("audit", box.id, "--follow", "--json")
    with subprocess.Popen(follow, env=installation.env, stdout=subprocess.PIPE, text=True) as audit:
        try:
            assert audit.stdout.readline()
            box.run("curl http://notes.test/inbox", check=True)
            assert any(json.loads(line)["protocol"] == "http" for line in audit.stdout)
        finally:
            audit.terminate()


def test_verify_finds_an_edited_record(product, records):
    installation = product.installation
    (use,) = matching(records, secrets=["AUDITED"], kind="request")

    def edit(old, new):
        at = f"position('{old}'::bytea in body)"
        change = f"SET body = overlay(body placing '{new}'::bytea from {at})"
        statement = f"UPDATE vault.audit {change} WHERE sequence = {use['sequence']}"
        psql = postgres.programs(installation.home) / "psql"
        subprocess.run([psql, "-qXc", statement, database_url(installation.settings)], check=True)

    product.cli("audit", "--verify")
    edit("/v1/items", "/v1/other")
    try:
        result = product.cli("audit", "--verify", check=False)
    finally:
        edit("/v1/other", "/v1/items")
    assert result.returncode == 1
    assert f"Record {use['sequence']} was changed" in result.stdout + result.stderr


def test_the_suggested_policy_lets_the_job_through_and_little_else(
    product, internet, records, box, tmp_path
):
    policy = tmp_path / "policy.toml"
    policy.write_text(product.cli("policy", "suggest", box.id).stdout)
    marker = secrets.token_hex(8)
    others = f"""
        set +e
        curl -s --insecure https://shop.test/{marker}
        curl -s -o /dev/null -X DELETE https://api.test/v1/items?{marker}
        curl -s -o /dev/null https://api.test/{marker}"""
    run = ("run", "--policy", policy, "--secret", "AUDITED")
    assert product.cli(*run, "--", "bash", "-c", JOB + others).stdout == OUTPUT
    assert not internet.ledger.saw(marker)
    box.run(others)
    assert len(internet.ledger.marked(marker)) == 3
