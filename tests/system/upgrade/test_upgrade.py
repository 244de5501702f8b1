"""Today's code opens all that an earlier release stored in the same data directory."""

import asyncio
import json
import secrets
import subprocess
from types import SimpleNamespace

import pytest

from caisson import Client, Sandbox
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images import Images
from tests.support.installation import CACHE, Installation, wait_for
from tests.support.registry.images import Image, entry, glibc_layer, tar
from tests.support.testbed.internet import small_internet
from tests.system.upgrade import store_everything
from tests.system.upgrade.releases import RELEASES, Release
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


@pytest.fixture(scope="module", params=RELEASES)
def upgraded(needs_vm, request, tmp_path_factory):
    # These come first, since the installation will have no way to Debian's archive.
    asyncio.run(Images(CACHE, VmmSettings()).build("base", print))
    release = Release(RELEASES[request.param]).install()
    archive = tmp_path_factory.mktemp("upgrade") / "image.tar"
    archive.write_bytes(Image([glibc_layer(), tar(entry("file", b"built"))]).oci_archive())

    with small_internet() as internet:
        settings = {"netgw": internet.netgw_settings, "scheduler": {"pool_size": 0}}
        with Installation(settings, namespace=internet.worker.path, start=False) as installation:
            stored = store_with(release, installation, archive)
            installation.up()
            with Client(installation.url, stored.api_key) as client:
                yield SimpleNamespace(internet=internet, client=client, stored=stored)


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
