"""Runs the host's git, pip, uv or npm with the network and the resolver of a rig's guest."""

import os
import subprocess

from caisson_lib.base.guest_network import GATEWAY_ADDRESS
from tests.support.gateway import PATIENCE

_TRUST = ("GIT_SSL_CAINFO", "PIP_CERT", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS")
_AUTHOR = {
    f"GIT_{who}_{what}": value
    for who in ("AUTHOR", "COMMITTER")
    for what, value in (("NAME", "Test"), ("EMAIL", "test@git.test"))
}
# So that no mirror that this machine is set up for is used.
_NO_SETTINGS = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "UV_NO_CONFIG": "1",
    "npm_config_globalconfig": os.devnull,
    "npm_config_update_notifier": "false",
}


def run_in(guest, home, script, check=True):
    """Gives stdout and stderr together. The resolver is changed in a mount namespace of its own."""
    (home / "resolv.conf").write_text(f"nameserver {GATEWAY_ADDRESS}\n")
    env = {"PATH": os.environ["PATH"], "HOME": str(home)} | _AUTHOR | _NO_SETTINGS
    env |= dict.fromkeys(_TRUST, str(guest.rig.root))
    script = f"mount --bind resolv.conf /etc/resolv.conf\n{script}"
    with guest.namespace.entered():
        done = subprocess.run(
            ["unshare", "--mount", "--propagation=private", "sh", "-ec", script],
            cwd=home,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE,
        )
    assert (done.returncode == 0) == check, done.stdout
    return done.stdout
