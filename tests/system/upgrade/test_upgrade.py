"""Today's code opens all that an earlier release stored in the same data directory.

It does so as that release left it, after a `store upgrade` that was killed, and after a whole one.
"""

import asyncio
import json
import secrets
import subprocess
from types import SimpleNamespace

import pytest

from caisson import Client, Sandbox
from caisson.errors import WrongStateError
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images import Images
from tests.support.installation import CACHE, Installation, wait_for
from tests.support.registry.images import Image, entry, glibc_layer, tar
from tests.support.size import only_full
from tests.support.testbed.internet import small_internet
from tests.system.lifecycle.resizing import has_disk
from tests.system.upgrade import store_everything
from tests.system.upgrade.releases import LAST_PLAIN, RELEASES, Release
from tests.system.upgrade.store_everything import ASK, REQUEST

VALUE = secrets.token_hex(16)


def store_with(release, installation, archive):
    env = installation.env | {"CAISSON_VMM_CACHE_DIR": str(release.image_cache)}

    def run(*argv):
        argv = ["nsenter", f"--net={installation.namespace}", *argv]
        result = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout

    run(release.caisson, "up", "--detach")
    stored = run(release.python, "-I", store_everything.__file__, archive, VALUE)
    installation.connect()
    run(release.caisson, "down")
    return SimpleNamespace(**json.loads(stored), api_key=installation.api_key)


def plain_chunks(installation):
    return [
        path for path in installation.home.path.glob("store/v1/chunks/*/*") if len(path.name) == 64
    ]


def advice(installation):
    found = json.loads(installation.cli("doctor", "--json", check=False).stdout)
    return next((each["fix"] for each in found if each["name"] == "store encryption"), "")


def leave_as_it_is(installation):
    pass


def interrupt(installation):
    """First with an object's chunks half written, and then with a manifest not yet marked."""
    chunks = installation.home.path / "store/v1/chunks"
    before = len([*chunks.glob("*/*")])
    with subprocess.Popen(installation.argv("store", "upgrade"), env=installation.env) as first:
        with installation.failpoint("vmm.upgrade.rewritten"):
            wait_for(lambda: len([*chunks.glob("*/[!.]*")]) > before, "an encrypted chunk")
            installation.kill("vmm")
        assert first.wait() == 1
    installation.wait_ready()
    with subprocess.Popen(installation.argv("store", "upgrade"), env=installation.env) as second:
        with installation.failpoint("scheduler.upgrade.rewritten") as point:
            point.wait()
            installation.kill("scheduler")
        assert second.wait() == 1
    installation.wait_ready()
    assert "Damaged: 0" in installation.cli("store", "verify").stdout


def encrypt(installation):
    wait_for(lambda: "caisson store upgrade" in advice(installation), "doctor's advice")
    assert plain_chunks(installation)
    assert "Damaged: 0" in installation.cli("store", "upgrade").stdout
    wait_for(lambda: not plain_chunks(installation), "the plain chunks to go", 60)
    wait_for(lambda: not advice(installation), "doctor to see it")
    assert "Damaged: 0" in installation.cli("store", "verify").stdout


CASES = [
    *(pytest.param((commit, leave_as_it_is), id=name) for name, commit in RELEASES.items()),
    pytest.param((RELEASES["0.1.0"], interrupt), id="interrupted", marks=only_full),
    pytest.param((RELEASES["0.1.0"], encrypt), id="encrypted", marks=only_full),
    pytest.param((LAST_PLAIN, encrypt), id="unreleased", marks=only_full),
]


@pytest.fixture(scope="module", params=CASES)
def upgraded(needs_vm, request, tmp_path_factory):
    # These come first, since the installation will have no way to Debian's archive.
    asyncio.run(Images(CACHE, VmmSettings()).build("base", print))
    commit, prepare = request.param
    release = Release(commit).install()
    archive = tmp_path_factory.mktemp("upgrade") / "image.tar"
    archive.write_bytes(Image([glibc_layer(), tar(entry("file", b"built"))]).oci_archive())

    with small_internet() as internet:
        settings = {"netgw": internet.netgw_settings, "scheduler": {"pool_size": 0}}
        with Installation(settings, namespace=internet.worker.path, start=False) as installation:
            stored = store_with(release, installation, archive)
            installation.up()
            prepare(installation)
            with Client(installation.url, stored.api_key) as client:
                yield SimpleNamespace(
                    installation=installation, internet=internet, client=client, stored=stored
                )


@pytest.fixture
def client(upgraded):
    with upgraded.internet.worker.entered():
        yield upgraded.client


@pytest.fixture
def stored(upgraded):
    return upgraded.stored


@pytest.fixture
def box(client, stored):
    return Sandbox.connect(stored.sandbox_id, client=client)


def output(box, command):
    return box.run(command, check=True).stdout


def test_a_suspended_sandbox_resumes_with_its_process_and_files(box, stored):
    assert box.refresh().state == "suspended"
    box.resume()
    assert stored.pid in [process.pid for process in box.processes.list()]
    assert output(box, ASK.format("echo $held")) == stored.held
    assert box.files.read_text("file") == "after the snapshot\n"


def test_a_secret_is_injected_for_the_placeholder_that_an_old_process_holds(upgraded, box):
    assert output(box, ASK.format(REQUEST.format("after-the-upgrade"))) == ""
    (arrived,) = upgraded.internet.ledger.marked("after-the-upgrade")
    assert arrived.header("authorization") == f"Bearer {VALUE}"


def test_a_snapshot_starts_with_its_memory_and_files(client, stored):
    with Sandbox.create("saved", client=client) as copy:
        assert output(copy, ASK.format("echo $held")) == stored.held
        assert copy.files.read_text("file") == "before the snapshot\n"


def test_a_cold_boot_of_old_disks_gets_todays_modules_and_disk_folder(client):
    with Sandbox.create("saved", client=client, cold=True) as booted:
        assert booted.files.read_text("file") == "before the snapshot\n"
        output(booted, "sudo ip link add one type bridge && mountpoint /var/lib/caisson/disk")


@only_full
def test_an_old_disk_grows_while_it_runs_only_after_one_cold_resize(client):
    for cold, cause in ((False, "booted it"), (True, "formatted it")):
        with Sandbox.create("saved", client=client, cold=cold) as old:
            with pytest.raises(WrongStateError, match=f"earlier release {cause}. Pass `--cold`"):
                old.resize(disk="5G")
            assert has_disk(old, 4096)
    with Sandbox.create("saved", client=client) as old:
        old.resize(disk="5G", cold=True)
        old.resize(disk="8G")
        assert has_disk(old, 8192) and old.files.read_text("file") == "before the snapshot\n"


def test_a_built_template_starts(client):
    with Sandbox.create("built", client=client) as built:
        assert output(built, "cat /file") == "built"


def test_a_volume_has_its_file(client):
    with Sandbox.create("built", client=client, volumes={"/data": "kept"}) as reader:
        assert reader.files.read_text("/data/file") == "on the volume\n"


def test_the_audit_chain_goes_on_from_the_old_records(client, stored):
    def records():
        return [[each.sequence, each.kind, each.host, each.path] for each in client.audit.records()]

    client.secrets.set("LATER", secrets.token_hex(16), hosts=["api.test"])
    wait_for(lambda: len(records()) > len(stored.audit), "a new record")
    assert records()[: len(stored.audit)] == stored.audit
    assert ["request", "api.test", "/before"] in [record[1:] for record in stored.audit]
    verified = client.audit.verify()
    assert verified.intact and verified.records > len(stored.audit)


@only_full
def test_the_store_is_encrypted_beside_a_sandbox_that_started_from_it(upgraded, client, stored):
    # This leaves the worker with a base of the template.
    Sandbox.create("built", client=client).delete()
    with Sandbox.create("saved", client=client, volumes={"/data": "kept"}) as copy:
        upgraded.installation.cli("store", "upgrade")
        assert copy.files.read_text("/data/file") == "on the volume\n"
        copy.suspend()
        copy.resume()
        assert output(copy, ASK.format("echo $held")) == stored.held
    assert not client.store.verify().damage
    for each in Sandbox.list(client=client):
        each.delete()
    wait_for(lambda: not plain_chunks(upgraded.installation), "the plain chunks to go", 60)
    with Sandbox.create("built", client=client) as built:
        assert output(built, "cat /file") == "built"
