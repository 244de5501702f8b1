"""What an E2B sandbox gets from its scope, and what its forks get from it."""

from datetime import datetime, timedelta


def test_the_longest_lifetime_binds_timeouts_and_a_fork_is_private(http, installation):
    installation.cli("scope", "create", "brief")
    installation.cli("scope", "set", "brief", "--default-lifetime", "1m", "--max-lifetime", "1h")
    assert "Longest lifetime 1h" in installation.cli("scope", "inspect", "brief").stdout
    key = installation.cli("key", "create", "brief", "--scope", "brief", "--role", "use").stdout

    def ask(method, path, **body):
        return http.request(
            method, path, json=body, headers={"authorization": f"Bearer {key.strip()}"}
        )

    def lasts(sandbox_id):
        info = ask("GET", f"/sandboxes/{sandbox_id}").json()
        return datetime.fromisoformat(info["endAt"]) - datetime.fromisoformat(info["startedAt"])

    refusal = ask("POST", "/sandboxes", timeout=3601)
    assert refusal.status_code == 400 and "at most 3600 s" in refusal.json()["message"]
    made = ask("POST", "/sandboxes", timeout=600, network={"allowPublicTraffic": True})
    box = made.raise_for_status().json()["sandboxID"]
    assert lasts(box) >= timedelta(seconds=600)
    for call in ("timeout", "fork"):
        assert ask("POST", f"/sandboxes/{box}/{call}", timeout=3601).status_code == 400
    ask("POST", f"/sandboxes/{box}/connect", timeout=7200).raise_for_status()
    assert lasts(box) == timedelta(hours=1)

    fork = ask("POST", f"/sandboxes/{box}/fork").json()[0]["sandbox"]["sandboxID"]
    # Nothing listens there, so a request that is let in gets 502.
    for each, status in ((box, 502), (fork, 403)):
        assert http.get("/", headers={"host": f"8000-{each}.localhost"}).status_code == status
        ask("DELETE", f"/sandboxes/{each}").raise_for_status()
