"""Git rules and dates as a user meets them: from the command line, with git in a guest."""

import pytest

from caisson import Sandbox
from tests.support.testbed.dated import CUTOFF, NEW, OLD, registries


@pytest.fixture
def repository(product):
    server = product.internet.git
    server.publish("team/app.git", {"README": "Ours\n"})
    product.client.secrets.set("FORGE", server.token, hosts=["git.test"])
    yield "git.test/team/app.git"
    product.client.secrets.delete("FORGE")


def test_a_token_that_opens_everything_moves_only_the_agents_branches(
    product, repository, tmp_path
):
    cli, url = product.cli, f"https://x:$FORGE@{repository}"
    (file := tmp_path / "job.toml").write_text(f'allow = ["npm@{CUTOFF}"]')
    rules = "--policy", str(file), "--allow", f"git:{repository}?push=agent/*"
    sandbox_id = cli("create", "--secret", "FORGE", *rules).stdout.strip()
    box = Sandbox.connect(sandbox_id, client=product.client)
    try:
        box.run(f"git clone -q {url} && git -C app push origin HEAD:agent/a", check=True)
        assert "allows pushing 'refs/heads/b'" in box.run("git -C app push origin HEAD:b").stderr
        other = box.run("git ls-remote https://x:$FORGE@git.test/repo")
        assert "allows reading 'repo'" in other.stderr
        commit = product.internet.git.git("team/app.git", "rev-parse", "agent/a")
        assert f"Push {'0' * 40}..{commit} to refs/heads/agent/a" in cli("audit", box.id).stdout
        with registries().serving(product.internet):
            index = box.run("curl -fsS https://registry.npmjs.org/dated", check=True).stdout
        assert OLD in index and NEW not in index

        explain = "policy", "explain", box.id, repository, "--exit-code", "--push", "b"
        assert cli(*explain, check=False).returncode == 3
        cli("update", box.id, "--allow", f"git:{repository}?push=b")
        cli(*explain)
        box.run("git -C app push origin HEAD:b", check=True)

        cli("update", box.id, "--record", "Deps")
        changed = Sandbox.connect(box.id, client=product.client).info.policy
        assert (changed.record, changed.allow[0].host) == ("deps", "git:git.test/team/app?push=b")
    finally:
        box.delete()
