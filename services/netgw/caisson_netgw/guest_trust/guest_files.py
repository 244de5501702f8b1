"""What a guest is given. The same root gives the same bytes, so that bases stay valid."""

import hashlib

import certifi
from cryptography import x509

from caisson_netgw.guest_trust import nss
from caisson_proto.guest.v1.agent_pb2 import Trust


def trust_for(root_pem: bytes) -> Trust:
    root = x509.load_pem_x509_certificate(root_pem)
    return Trust(
        root_pem=root_pem,
        subject_hash=_subject_hash(root),
        nss_database=nss.database_files(root),
        # Mozilla's, since the host's own may include roots that are private to its operator.
        public_roots_pem=certifi.contents().encode(),
    )


def _subject_hash(root: x509.Certificate) -> str:
    """The name under which OpenSSL looks for a root in a folder."""
    canonical = b"".join(
        # Each part in lower case, without the two bytes that open a short DER sequence.
        x509.Name([x509.NameAttribute(part.oid, str(part.value).lower())]).public_bytes()[2:]
        for part in root.subject
    )
    return hashlib.sha1(canonical, usedforsecurity=False).digest()[3::-1].hex()
