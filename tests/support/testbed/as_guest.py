"""Runs a program of the host with a guest's network, resolver and trust.

It is for clients that are too slow under emulation. It runs in a copy of the host's files, so
those stay as they are.
"""

import shutil

from caisson_guest.trust import Trust, adding
from caisson_guest.trust.tree import inside
from caisson_lib.base.guest_network import GATEWAY_ADDRESS
from tests.support.host_copy import host_copy


def as_trust(given):
    """From what netgw gives."""
    database = dict(given.nss_database)
    return Trust(given.root_pem, given.subject_hash, database, given.public_roots_pem)


def run_as_guest(namespace, trust, script, programs=()):
    """With no `trust`, it has only the host's. `programs` are put on its PATH."""
    with host_copy() as image, namespace.entered():
        for program in programs:
            shutil.copy(shutil.which(program), image / "usr/bin")
        image.run(f"rm -f /etc/resolv.conf; echo nameserver {GATEWAY_ADDRESS} > /etc/resolv.conf")
        with inside(image.root):
            env = adding.add(as_trust(trust), {}) if trust else {}
        return image.run(script, env, check=False)
