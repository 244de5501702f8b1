"""What sandboxes record is installed again while every host is away."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from caisson import errors
from tests.support.size import only_full
from tests.support.testbed import installs, tools
from tests.support.testbed.installs import hosts_away
from tests.support.testbed.ledger import eventually

SCOPE = "recorded"
RIGHTS = {"allow": installs.ALLOW, "secrets": ["GIT"], "scope": SCOPE}


@pytest.fixture(scope="session")
def image():
    return tools.guest_tools()


@pytest.fixture(scope="module", autouse=True)
def scope(image, product):
    product.client.scopes.create(SCOPE)
    product.client.secrets.set("GIT", product.internet.git.token, hosts=["git.test"], scope=SCOPE)


def install(box, clients):
    result = box.run(installs.script(clients), user="root")
    assert result.exit_code == 0, result.stdout + result.stderr
    return result.stdout


def record_and_replay_in_forks(product, parent, clients, count):
    name = f"deps-{count}"
    with ExitStack() as stack:
        parent.set_policy(allow=installs.ALLOW, record=name)
        with parent.fork()[0] as recorder:
            recorded = install(recorder, clients)
        assert all(installs.FILES[client] in recorded for client in clients)
        parent.set_policy(allow=installs.ALLOW, replay=name)
        forks = [stack.enter_context(fork) for fork in parent.fork(count)]
        # Emulated guests that share a core would pass their clients' timeouts.
        with hosts_away(product.internet), ThreadPoolExecutor(2) as pool:
            assert [*pool.map(lambda fork: install(fork, clients), forks)] == [recorded] * count
            missed = forks[0].run("curl -sS https://pypi.org/simple/absent/").stdout
        assert f"--record {name}" in missed
        assert eventually(lambda: [r for r in product.audit(forks[0]) if r.rule == "replay"])


def test_forks_install_the_same_bytes(product):
    with product.sandbox(**RIGHTS) as parent:
        record_and_replay_in_forks(product, parent, ["git"], 2)


@only_full
def test_ten_forks_install_the_same_bytes_with_every_client(product, image):
    with tools.equipped_sandbox(product, image, disk="2G", **RIGHTS) as equipped:
        # Its tools are written past the volume's own record, so no fork would have them.
        script = "cp -a /mnt/clients /copy; umount /mnt/clients; mount --bind /copy /mnt/clients"
        equipped.run(script, user="root", check=True)
        record_and_replay_in_forks(product, equipped, list(installs.INSTALLS), 10)
    product.client.volumes.delete("clients")


def test_the_command_line_records_lists_verifies_and_deletes(product):
    def run(*options):
        command = "curl -sS https://notes.test/"
        return product.cli("run", "--allow", "notes.test", *options, "--", *command.split()).stdout

    def objects():
        return {*(product.installation.home.path / "store/v1/objects").iterdir()}

    before = objects()
    assert run("--record", "Notes") == "hello from notes.test"
    (manifest,) = (path for path in objects() - before if path.name.isalnum())
    with hosts_away(product.internet):
        assert run("--replay", "notes") == "hello from notes.test"
    listed = json.loads(product.cli("recording", "ls", "--json").stdout)
    assert (listed[0]["name"], listed[0]["responses"]) == ("notes", 1)
    assert listed[0]["id"] in product.cli("recording", "ls").stdout

    manifest.unlink()
    (damage,) = product.client.store.verify().damage
    assert [(each.kind, each.name) for each in damage.affects] == [("recording", "notes")]
    product.cli("recording", "rm", "notes")
    with pytest.raises(errors.NotFoundError, match="no recording 'notes'"):
        product.sandbox(replay="notes")
