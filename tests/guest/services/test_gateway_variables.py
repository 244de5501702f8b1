"""The gateway's variables hold however a shell is reached."""

import pytest

from caisson_guest.trust import variables

WAYS = {
    "a command": "env",
    "sudo": "sudo env",
    "sudo -i": "sudo -i env",
    "su -": "sudo env -i su - user -c env",
    "a login shell": "env -i bash -lc env",
    # It reads no profile, so it has only what PAM gives it, as under sshd and cron.
    "PAM alone": "sudo env -i su - user -s /usr/bin/env",
}


def variables_by(guest, way, **options):
    return dict(line.partition("=")[::2] for line in guest.sh(WAYS[way], **options).splitlines())


@pytest.mark.parametrize("way", WAYS)
def test_they_hold(guest, way):
    assert variables.WITH_JAVA.items() <= variables_by(guest, way).items()


def test_without_the_files_they_do_not(fresh):
    files = "/etc/environment /etc/profile.d/00-caisson-trust.sh /etc/sudoers.d/caisson-trust"
    fresh.sh(f"rm {files}", user="root")
    assert [way for way in WAYS if "SSL_CERT_FILE" in variables_by(fresh, way)] == ["a command"]


def test_a_commands_own_values_win(guest):
    env = {"PIP_CERT": "/own", variables.JAVA: "-Xmx1g"}
    found = variables_by(guest, "sudo -i", env=env)
    assert found["PIP_CERT"] == "/own"
    assert found[variables.JAVA] == f"{variables.WITH_JAVA[variables.JAVA]} -Xmx1g"
