"""A cluster on one machine, set up by the commands of docs/operating/deploy.md."""

import json

import pytest

from tests.support.emulated_host.tree import FIRECRACKER
from tests.support.installation import as_toml, wait_for
from tests.support.systemd_host.manual import example
from tests.support.systemd_host.shell import PATIENCE
from tests.support.systemd_host.system import CLUSTER_CLONE
from tests.system.systemd import vms

CONTROL = ("vault", "scheduler", "api")
VMM = "caisson-vmm.service"
S3 = "http://127.0.0.1:8333"
SETTINGS = {
    "cluster": {"scheduler": "127.0.0.1", "vault": "127.0.0.1", "host": "127.0.0.1"},
    "scheduler": {"pool_size": 0, "reconcile_seconds": 10},
    "store": {"url": "s3://caisson", "endpoint": S3},
    "vmm": {"firecracker_dir": FIRECRACKER},
}
_DATABASE = """
pg_createcluster --start 17 main -- --no-sync
runuser -u postgres -- psql -c "create role caisson login password 'password'" \\
    -c 'create database caisson owner caisson'
umask 077
for service in scheduler vault; do
    echo CAISSON_DATABASE_URL=postgresql://caisson:password@127.0.0.1/caisson \\
        > /etc/caisson/$service.env
done
"""
_BUCKET = """
umask 077
printf '%s\\n' AWS_ACCESS_KEY_ID=key AWS_SECRET_ACCESS_KEY=secret > /etc/caisson/worker.env
mkdir /srv/s3
systemd-run --unit=s3 -p EnvironmentFile=/etc/caisson/worker.env \\
    -E WEED_MASTER_VOLUME_GROWTH_COPY_1=1 \\
    weed server -dir=/srv/s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \\
    -master.peers=none -volume.max=64 -s3 -s3.port.iceberg=0
"""
# The first write makes the bucket.
_WRITE = f"""
curl --silent --fail -X PUT --user key:secret --aws-sigv4 aws:amz:us-east-1:s3 \\
    -H x-amz-content-sha256:UNSIGNED-PAYLOAD --data {"x" * 4096} {S3}/caisson/probe
"""


def in_the_clone(host, script):
    return host.run(f"cd {CLUSTER_CLONE}\n{script}")


@pytest.fixture
def caisson(host):
    variables = "CAISSON_URL=http://127.0.0.1:8470 CAISSON_API_KEY=$(< /root/key)"
    return lambda arguments: host.run(f"{variables} caisson {arguments}")


@pytest.fixture
def box(caisson):
    (only,) = json.loads(caisson("ls --json"))
    return only["id"]


def test_the_quickstart_is_uninstalled(host):
    # Only the images stay, which could not be built again here.
    host.run("mv /var/lib/caisson/cache /var/lib/images")
    host.run(example("docs/operating/operations.md", "systemctl disable"))
    assert vms.unit_property(host, "caisson", "LoadState") == "not-found"
    host.run("mkdir -m 700 /var/lib/caisson; mv /var/lib/images /var/lib/caisson/cache")


def test_the_control_services_start_in_their_sandboxes(host):
    host.run("mkdir /etc/caisson")
    settings = "".join(f"{name} = {as_toml(table)}\n" for name, table in SETTINGS.items())
    host.write("/etc/caisson/caisson.toml", settings)
    host.run(_BUCKET + _DATABASE)
    in_the_clone(host, example("docs/operating/deploy.md", "daemon-reload"))
    in_the_clone(host, "caisson cluster init keys")
    output = in_the_clone(host, example("docs/operating/deploy.md", "systemd-sysusers"))
    host.write("/root/key", output.split()[-1])
    for service in CONTROL:
        pid = vms.unit_property(host, f"caisson-control@{service}", "MainPID")
        status = host.run(f"cat /proc/{pid}/status")
        assert "NoNewPrivs:\t1" in status and "Seccomp:\t2" in status
        assert host.run(f"stat -c %U /proc/{pid}") == f"caisson-{service}\n"


def test_a_worker_joins_and_runs_a_sandbox_inside_its_unit(host, caisson):
    wait_for(lambda: host.attempt(_WRITE)[0] == 0, "the bucket")
    wait_for(lambda: host.attempt("curl -sf 127.0.0.1:8470/healthz")[0] == 0, "the api")
    caisson("worker token > /etc/caisson/token")
    host.run("echo CAISSON_CLUSTER_JOIN_TOKEN_FILE=/etc/caisson/token >> /etc/caisson/worker.env")
    host.run("systemctl enable --now caisson-worker")
    await_worker(caisson)
    vms.assert_it_is_firecracker_inside(host, vms.start_sandbox(caisson), VMM)
    for service in CONTROL:
        assert vms.unit_property(host, f"caisson-control@{service}", "NRestarts") == "0"


def await_worker(caisson):
    def online():
        return [worker for worker in json.loads(caisson("worker ls --json")) if worker["online"]]

    wait_for(online, "the worker", PATIENCE)


def await_answer(host, caisson, box):
    wait_for(lambda: host.attempt("ss -Hltn sport = 8474 | grep .")[0] == 0, "the vmm")
    await_worker(caisson)
    vms.assert_it_has_its_memory(caisson, box)


def test_the_vm_outlives_a_restart_and_a_kill_of_the_vmm(host, caisson, box):
    before = vms.pid_of(host, box)
    host.run(f"systemctl restart {VMM} caisson-netgw")
    await_answer(host, caisson, box)
    vms.kill_and_await_restart(host, VMM, vms.unit_property(host, VMM, "MainPID"))
    await_answer(host, caisson, box)
    assert vms.pid_of(host, box) == before
    vms.assert_it_is_firecracker_inside(host, box, VMM)


def test_stopping_the_worker_leaves_nothing_of_it_running(host, caisson, box):
    caisson(f"rm {box}")
    host.run("systemctl stop caisson-worker")
    assert vms.unit_property(host, "caisson-worker", "Result") == "success"
    for unit in (VMM, "caisson-netgw"):
        wait_for(lambda u=unit: vms.unit_property(host, u, "ActiveState") == "inactive", unit)
