"""Adds the gateway's root to what a file tree trusts, and takes it out again.

The agent does so to a template, a build to its disk, and the wrapper of runc to a container. Each
makes that tree its root first, so that every path and link means what it will mean there.
"""

from typing import NamedTuple

FOLDER = "/etc/caisson/trust"
ROOT = f"{FOLDER}/root.crt"
SUBJECT_HASH = f"{FOLDER}/subject-hash"
NSS_DATABASE = f"{FOLDER}/nssdb"
# Links to the system's own stores, so that what is added to those later counts too.
BUNDLE = f"{FOLDER}/bundle.crt"
JAVA_STORE = f"{FOLDER}/cacerts"
# Written last. It is empty where Java needs no variable.
JAVA_OPTIONS = f"{FOLDER}/java-options"


class Trust(NamedTuple):
    root_pem: bytes
    # The name under which OpenSSL looks for the root in a folder.
    subject_hash: str
    # The files of an NSS database that trusts the root, by name.
    nss_database: dict[str, bytes]
    # For a tree that has no roots: under an open policy, clients see real certificates.
    public_roots_pem: bytes
