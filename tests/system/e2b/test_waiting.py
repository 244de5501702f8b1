"""E2B's clients on a full quota."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.e2b_clients.running import scenario
from tests.support.installation import wait_for

# Harbor waits for a slot only after a RateLimitException with these words.
WORDS = "maximum number of concurrent"
BRIEF = {"Caisson-Wait-Seconds": "1"}


@pytest.fixture(scope="module")
def full(installation, product):
    """The key of a scope that may have one sandbox, and a list with the one that it has."""
    scope, client = f"t{uuid.uuid4().hex[:8]}", product.client
    with installation.entered():
        client.scopes.create(scope)
        client.quotas.set(scope, sandboxes=1, memory=2048)
        key = client.keys.create(scope=scope, role="use").token
        made = installation.http.post("/v1/sandboxes", json={"scope": scope})
    held = [made.raise_for_status().json()["sandbox"]["id"]]
    yield key, held
    with installation.entered():
        installation.http.delete(f"/v1/sandboxes/{held[0]}").raise_for_status()


@scenario
async def test_past_its_wait_a_create_fails_in_the_words_that_harbor_looks_for(e2b, full):
    with pytest.raises(e2b.RateLimitException, match=f"{WORDS}.* waited"):
        await e2b.Sandbox.create(api_key=full[0], headers=BRIEF)


def test_javascript_gets_those_words_too(javascript, full):
    source = """
        const refused = await e2b.Sandbox.create({apiKey, headers}).catch((error) => error);
        assert(refused instanceof e2b.RateLimitError, refused);
        console.log(refused.message);
    """
    assert WORDS in javascript(source, apiKey=full[0], headers=BRIEF)


def test_only_a_call_that_could_fit_later_gets_them_and_no_client_repeats_it(http, full):
    def create(memory, wait):
        headers = {"authorization": f"Bearer {full[0]}", "caisson-wait-seconds": wait}
        return http.post("/sandboxes", json={"memoryMB": memory}, headers=headers)

    later, never = create(512, "0"), create(2049, "600")
    assert (later.status_code, later.headers["should-retry"]) == (429, "false")
    assert WORDS in later.text and WORDS not in never.text and "quota" in never.text
    assert create(512, "soon").status_code == 400


@pytest.mark.clients("new-sync")
def test_an_unmodified_client_waits_its_turn(client, http, full):
    async def create(e2b, key):
        return (await e2b.Sandbox.create(api_key=key)).sandbox_id

    key, held = full
    with ThreadPoolExecutor(1) as pool:
        creation = pool.submit(client.run, create, key)
        wait_for(lambda: http.get("/v1/queue").json()["calls"], "the call to wait")
        http.delete(f"/v1/sandboxes/{held[0]}").raise_for_status()
        held[0] = creation.result()
