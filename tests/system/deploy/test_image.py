"""The container image, built for real. It takes minutes, so only `--full` runs this."""

import json
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from caisson import Client, Sandbox
from caisson_bench.harness.namespaces import new_namespace
from caisson_lib.base.home import Home
from caisson_lib.settings import parse_settings
from caisson_vmm.worker.cleanup import remove_all
from tests.support.cluster.database import Database
from tests.support.installation import PATIENCE, as_toml, wait_for
from tests.support.seaweedfs import SeaweedFS
from tests.support.size import only_full
from tests.system.deploy.image import Image, make_base

pytestmark = [pytest.mark.vm, only_full, pytest.mark.timeout(3600)]

CONTROL = ("vault", "scheduler", "api")
PATIENT = {"CAISSON_VMM_BOOT_TIMEOUT_SECONDS": str(PATIENCE)}
# How guests' images get their packages here.
OUTBOUND = {
    name: value
    for name, value in os.environ.items()
    if name.lower().endswith("_proxy") or name.startswith("CAISSON_VMM_DEBIAN_")
}


@pytest.fixture(scope="module")
def image():
    with tempfile.TemporaryDirectory(prefix="caisson-image-", dir="/var/tmp") as folder:
        make_base(Path(folder))
        built = Image(Path(folder))
        built.build()
        yield built


@pytest.fixture(scope="module")
def trial(image):
    """With an empty cache, so that the image's own programs build the guests' images."""
    options = {"volumes": image.volumes("worker"), "env": PATIENT | OUTBOUND, "privileged": True}
    return json.loads(image.run("doctor", "--trial", "--json", **options))


def test_it_prints_its_help_and_holds_no_key_database_or_build_tool(image):
    assert "Usage: caisson" in image.run()
    for folder in ("etc/ssl/private", "var/lib/postgresql", "var/lib/caisson"):
        assert not [path for path in (image.root / folder).rglob("*") if path.is_file()]
    assert not any((image.root / name).exists() for name in ("source", "opt/uv"))


def test_the_trial_passes_in_it(trial):
    assert trial["passed"]
    assert {finding["name"] for finding in trial["findings"]} <= {"driver", "cgroups", "disk"}


@contextmanager
def serving(image, name, *arguments, **options):
    """Gives a function that tells whether to stop waiting for it."""
    log = image.folder / f"{name}.log"
    with log.open("wb") as output:
        argv = image.argv(*arguments, **options)
        process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield lambda: process.poll() is not None or '"serving"' in log.read_text()
        assert process.poll() is None
    finally:
        process.kill()
        process.wait()
        print(log.read_text()[-3000:])


def test_a_cluster_of_containers_runs_a_sandbox_and_only_the_worker_is_root(image, trial):
    with ExitStack() as stack:
        enter = stack.enter_context
        namespace = enter(new_namespace())
        database = enter(Database(namespace, "127.0.0.1"))
        store = enter(SeaweedFS(namespace.path))
        enter(namespace.entered())
        peers = {"CAISSON_CLUSTER_SCHEDULER": "127.0.0.1", "CAISSON_CLUSTER_VAULT": "127.0.0.1"}

        keys = image.volumes("keys")
        image.run("cluster", "init", "/var/lib/caisson/keys", volumes=keys)
        control = {
            name: {
                "volumes": image.volumes(name) | {"/mnt": keys["/var/lib/caisson"] / "keys" / name},
                "env": peers
                | {"CAISSON_CLUSTER_TLS_DIR": "/mnt", "CAISSON_DATABASE_URL": database.url},
            }
            for name in CONTROL
        }
        for is_up in [enter(serving(image, n, "serve", n, **control[n])) for n in CONTROL]:
            wait_for(is_up, "a control service")
        key = image.run("cluster", "admin-key", **control["vault"]).strip()
        client = enter(Client("http://127.0.0.1:8470", key))

        volumes = image.volumes("worker")
        data = volumes["/var/lib/caisson"]
        login = {"CAISSON_URL": client.url, "CAISSON_API_KEY": key}
        (data / "token").write_text(image.run("worker", "token", env=login))
        tables = {
            "cluster": {"join_token_file": "token", "allow_emulation": True},
            "store": store.settings(),
        }
        (data / "caisson.toml").write_text(
            "".join(f"{name} = {as_toml(table)}\n" for name, table in tables.items())
        )
        stack.callback(remove_all, parse_settings(Home(data), "", {}))
        worker = {"volumes": volumes, "env": peers | PATIENT | store.env, "privileged": True}
        # In one container, since the vmm enters the namespaces that netgw mounts.
        both = "caisson serve netgw & exec caisson serve vmm"
        wait_for(enter(serving(image, "worker", both, entrypoint=["sh", "-c"], **worker)), "worker")
        wait_for(lambda: any(each.online for each in client.workers.list()), "the worker")

        with Sandbox.create(memory=256, client=client) as box:
            box.files.write("/dev/shm/note", "kept")
            box.suspend()
            assert box.run("cat /dev/shm/note", check=True).stdout == "kept"
