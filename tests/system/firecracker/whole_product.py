"""One installation's life on Firecracker, as a user sees it. The tests go on from each other.

`python -m tests.support.emulated_host` runs this. Its name keeps it from a plain `pytest`, since
it needs KVM.
"""

import hashlib
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from caisson import Client, Sandbox
from tests.support.installation import wait_for
from tests.system.firecracker.origin import HOST, PAGE, origin

TOKEN = "the-real-token-0123456789"


@pytest.fixture(scope="module")
def world(installation, authority):
    installation.wait_ready()
    with (
        origin(authority.issue([HOST])) as secure,
        origin() as plain,
        Client(installation.url, installation.api_key) as client,
    ):
        yield SimpleNamespace(installation=installation, client=client, secure=secure, plain=plain)


@pytest.fixture(scope="module")
def keeper(world):
    """A sandbox with a volume."""
    world.client.volumes.create("notes", size=64)
    return Sandbox.create(volumes={"/notes": "notes"}, client=world.client)


@pytest.fixture(scope="module")
def box(world):
    # A pool begins with its first use.
    Sandbox.create(client=world.client).delete()
    world.client.secrets.set("TOKEN", TOKEN, hosts=[world.secure.address])
    wait_for(lambda: any(pool.warm for pool in world.client.workers.list()[0].pools), "the pool")
    allow = [world.secure.address, f"http://{world.plain.address}"]
    return Sandbox.create(allow=allow, secrets=["TOKEN"], client=world.client)


def output(box, script):
    return box.run(["bash", "-c", script], check=True).stdout


def vmm_of(world, box):
    folder = world.installation.home.state("vmm") / "machines" / box.id
    return Path("/proc", (folder / "pid").read_text())


def assert_the_secret_is_attached(world, box):
    world.secure.authorizations.clear()
    request = f'curl -sS -H "Authorization: Bearer $TOKEN" https://{world.secure.address}/'
    assert output(box, request) == PAGE.decode()
    assert world.secure.authorizations == [f"Bearer {TOKEN}"]


def test_firecracker_is_chosen_and_reported(world):
    assert "Driver: firecracker (KVM works)" in world.installation.started.stderr
    (worker,) = world.client.workers.list()
    assert (worker.driver, worker.emulated) == ("firecracker", False)


def test_a_sandbox_comes_from_the_pool_and_runs_commands(world, box):
    assert box.info.from_pool and box.info.driver == "firecracker"
    assert (vmm_of(world, box) / "exe").readlink().name.startswith("firecracker")
    result = box.run("python3 -c 'print(6*7)'; cat >&2; exit 3", stdin="in")
    assert (result.stdout, result.stderr, result.exit_code) == ("42\n", "in", 3)


def test_a_file_goes_in_and_out(box):
    content = random.Random(1).randbytes(1 << 20)
    box.files.write("blob", content)
    assert output(box, "md5sum blob").split()[0] == hashlib.md5(content).hexdigest()
    assert box.files.read("blob") == content


def test_the_gateway_attaches_a_secret_and_refuses_other_names(world, box):
    assert_the_secret_is_attached(world, box)
    assert TOKEN not in output(box, "echo ${TOKEN:?}")
    assert box.run(["getent", "hosts", "elsewhere.test"]).exit_code == 2


def test_a_process_lives_through_pause_suspend_and_a_killed_vmm(world, box):
    process = box.processes.start(["bash", "-c", "read a; read b; echo $a$b"], open_stdin=True)
    process.send("kept \n")
    disk = world.installation.home.state("vmm") / "machines" / box.id / "disk"
    output(box, "head -c 4M /dev/zero > gone; sync; rm gone")
    held = disk.stat().st_blocks * 512
    box.pause()
    assert box.info.state == "paused"
    assert disk.stat().st_blocks * 512 < held - (3 << 20)
    box.resume()

    before = vmm_of(world, box)
    box.suspend()
    assert box.info.state == "suspended" and not before.exists()
    box.resume()
    assert_the_secret_is_attached(world, box)

    before = vmm_of(world, box)
    world.installation.kill("vmm")
    world.installation.wait_ready("vmm")
    process.send("it\n")
    assert process.wait().stdout == "keptit\n"
    assert vmm_of(world, box) == before and before.exists()


def test_a_fork_has_the_packets_that_arrived_after_an_earlier_snapshot(world, box):
    """They are written to memory by the VMM, not by the guest, and nothing has read them yet."""
    box.files.write("/dev/shm/note", "first")
    box.snapshot("first")
    script = (
        f"exec 3<>/dev/tcp/{HOST}/{world.plain.server_port}; "
        f"printf 'GET / HTTP/1.1\\r\\nHost: {world.plain.address}\\r\\n\\r\\n' >&3; read; "
        f"while read -r line <&3 && (( ${{#line}} > 1 )); do :; done; head -c {len(PAGE)} <&3"
    )
    reader = box.processes.start(["bash", "-c", script], open_stdin=True)
    queued = f"ss -Htn 'dport = :{world.plain.server_port}'"
    wait_for(lambda: int((output(box, queued) or "- 0").split()[1]) > len(PAGE), "the reply")
    (fork,) = box.fork()
    with fork:
        copy = fork.processes.attach(reader.pid)
        copy.send("\n")
        assert copy.wait().stdout == PAGE.decode()
        fork.files.write("/dev/shm/note", "fork")
        assert output(fork, "uname -n") == f"{fork.id}\n"
    assert box.files.read_text("/dev/shm/note") == "first"


def test_a_rollback_undoes_later_writes(box):
    box.files.write("/dev/shm/note", "second")
    box.files.remove("blob")
    box.rollback("first")
    assert output(box, "cat /dev/shm/note; ls") == "firstblob\n"


def test_a_volume_outlives_its_sandbox(world, keeper):
    keeper.files.write("/notes/note", "lasting")
    keeper.delete()
    with Sandbox.create(volumes={"/in": "notes:ro"}, client=world.client) as reader:
        assert reader.files.read_text("/in/note") == "lasting"


def test_down_leaves_nothing(world, box):
    vmm = vmm_of(world, box)
    assert "process" in " ".join(world.installation.leftovers())
    world.installation.down()
    assert not vmm.exists()
    stored = f"file {world.installation.home.path}/store/"
    assert {left for left in world.installation.leftovers() if not left.startswith(stored)} == set()
