"""Debian's own packages, copied in and used as docs/using/linux.md says."""

import pytest

from tests.support.guest import LIMITS, limits_in
from tests.support.installation import wait_for
from tests.support.registry.images import from_debian
from tests.support.size import only_full

SERVERS = [
    *("cron", "cron-daemon-common", "sensible-utils", "systemd-standalone-sysusers"),
    *("openssh-server", "openssh-sftp-server", "libwrap0", "libwtmpdb0", "runit-helper"),
    *("ucf", "libtext-charwidth-perl", "libtext-wrapi18n-perl"),
]
REDIS = ["redis-server", "redis-tools", "libatomic1", "libjemalloc2", "liblzf1"]


def copy_in(guest, name, packages):
    archive = from_debian(f"test-{name}", {"tree": packages}, "tar -cf result -C tree-packages .")
    guest.write("/tmp/packages.tar", archive.read_bytes())
    guest.sh("mkdir /tmp/packages; tar -xf /tmp/packages.tar -C /tmp/packages")


def install(guest, name, packages):
    copy_in(guest, name, packages)
    guest.sh("DEBIAN_FRONTEND=noninteractive apt-get install -y /tmp/packages/*.deb", user="root")


def test_the_user_mounts_fuse(fresh):
    copy_in(fresh, "bindfs", ["bindfs", "libfuse2t64"])
    fresh.sh("for each in /tmp/packages/*.deb; do dpkg -x $each /; done", user="root")
    fresh.sh("mkdir real seen; echo through > real/file; bindfs --no-allow-other real seen")
    assert fresh.sh("cat seen/file; stat -f -c %T seen").split() == ["through", "fuse"]
    fresh.sh("fusermount -u seen && test ! -e seen/file")

    fresh.sh("sudo bindfs -o allow_other real seen")
    assert fresh.read("seen/file") == b"through\n"


@only_full
@pytest.mark.slow
def test_sshd_and_cron_start_as_services_and_keep_the_limits(fresh):
    install(fresh, "servers", SERVERS)
    fresh.sh("echo '* * * * * cat /proc/self/limits > new; mv new by-cron' | crontab -")
    # So that a session cannot have the limit by inheritance alone.
    fresh.sh("ulimit -Sn 1024 && service ssh start && service cron start", user="root")
    fresh.sh("ssh-keygen -qN '' -f ~/.ssh/id_ed25519; cp .ssh/id_ed25519.pub .ssh/authorized_keys")
    ssh = "ssh -o StrictHostKeyChecking=no localhost cat /proc/self/limits"
    assert limits_in(fresh.sh(ssh)) == LIMITS
    assert limits_in(wait_for(lambda: fresh.sh("cat by-cron || true"), "cron")) == LIMITS

    fresh.sh("sudo rm /etc/security/limits.d/00-caisson.conf")
    assert limits_in(fresh.sh(ssh))["open files"] == ("1024", "524288")


@only_full
@pytest.mark.slow
def test_a_service_starts_from_the_command_in_its_unit(fresh):
    install(fresh, "redis", REDIS)
    assert fresh.run("redis-cli ping").exit.code
    settings = fresh.sh("grep '^[A-Za-z]*=' /lib/systemd/system/redis-server.service")
    unit = dict(line.split("=", 1) for line in settings.splitlines())
    fresh.sh(f"sudo install -d -o {unit['User']} /run/{unit['RuntimeDirectory']}")
    fresh.start(unit["ExecStart"], user=unit["User"])
    wait_for(lambda: fresh.run("redis-cli ping").stdout == b"PONG\n", "Redis")
