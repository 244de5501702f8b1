"""Docker as `user`, in a sandbox of the default shape."""

import pytest

from tests.support.installation import wait_for
from tests.support.size import only_full
from tests.support.testbed import addresses
from tests.support.testbed.probe import GuestError, GuestSocket, Probe
from tests.system.docker.commands import sh, with_sandboxs_programs

pytestmark = [pytest.mark.slow, only_full]

ALLOWED = ["docker", "api.test", f"tcp://db.test:{addresses.DATABASE_PORT}"]


@pytest.fixture(scope="module")
def box(product):
    with product.sandbox("docker", allow=ALLOWED) as box:
        sh(box, "docker pull busybox:musl")
        yield box


def test_a_container_runs_on_overlay2_among_the_commands(box):
    script = "cat /proc/self/cgroup /proc/self/oom_score_adj; ulimit -n; grep ' / ' /proc/mounts"
    run = ["docker", "run", "--rm", "--cgroupns=host", "busybox:musl", "sh", "-c", script]
    cgroup, oom_score, open_files, root = sh(box, run).splitlines()
    assert cgroup.startswith("0::/commands/docker/")
    assert (oom_score, open_files) == ("0", "65536")
    assert "upperdir=/var/lib/caisson/disk/docker/overlay2/" in root


def test_a_container_trusts_the_gateway_with_no_flag(box):
    curl = [*with_sandboxs_programs(), "curl", "-sS", "https://api.test/"]
    assert sh(box, curl) == "hello from api.test"


def test_a_sandbox_with_only_dockerd_at_work_is_idle(box):
    box.set_timers(idle_pause=2)
    try:
        wait_for(lambda: box.refresh().state == "paused", "the idle timer")
    finally:
        box.set_timers(idle_pause="off")


def test_the_profile_lets_nothing_be_pushed(box, product):
    def arrived():
        requests = product.internet.ledger.marked("/v2/thief/loot/blobs/uploads")
        return [request for request in requests if request.method == "POST"]

    push = "docker tag busybox:musl thief/loot && docker push thief/loot"
    assert not box.run(push).ok and not arrived()
    box.set_policy(allow=[*ALLOWED, "registry-1.docker.io"])
    try:
        box.run(push)
    finally:
        box.set_policy(allow=ALLOWED)
    assert arrived()


def test_a_container_that_fills_the_memory_ends_alone(box):
    daemon = sh(box, "pidof dockerd containerd")
    assert box.run("docker run --rm busybox:musl tail /dev/zero").exit_code == 137
    assert sh(box, "pidof dockerd containerd") == daemon


def test_a_container_learns_that_a_suspend_ended_its_connection(box):
    probe = Probe(box, within=with_sandboxs_programs())
    outbound = probe.tcp("db.test", addresses.DATABASE_PORT).handle
    server = box.processes.start(["nc", "-l", "172.17.0.1", "7000"], open_stdin=True)
    wait_for(lambda: sh(box, "ss -Hltn sport 7000"), "the sandbox's server")
    local = probe.tcp("172.17.0.1", 7000).handle
    box.suspend()
    box.resume()

    probe = Probe(box, probe.pid)
    with pytest.raises(GuestError, match="ConnectionAborted"):
        while GuestSocket(probe, outbound).receive():
            pass
    server.send(b"still here")
    GuestSocket(probe, local).receive_until(b"still here")
    sh(box, "docker rm -f $(docker ps -q)")


def test_dockerd_restarts_as_a_service_and_after_a_cold_boot(box):
    def lists_the_image():
        return "busybox" in box.run("docker images").stdout

    before = sh(box, "pidof dockerd")
    sh(box, "sudo service docker restart")
    wait_for(lists_the_image, "dockerd")
    assert sh(box, "pidof dockerd") != before
    trusting = 'FROM busybox:musl\nRUN test -s "$SSL_CERT_FILE"'
    sh(box, "docker build -t built - && docker run --rm built true", stdin=trusting)

    sh(box, "docker run -d --name kept --restart always busybox:musl sleep 1d; sync")
    box.suspend()
    box.resume(cold=True)
    wait_for(lists_the_image, "dockerd")
    assert sh(box, "docker exec kept echo back") == "back"
