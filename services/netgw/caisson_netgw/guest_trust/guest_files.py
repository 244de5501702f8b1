"""Where each client in a Debian guest looks for roots. The same root gives the same bytes."""

import hashlib

from cryptography import x509

from caisson_netgw.guest_trust import java, nss
from caisson_proto.netgw.v1.network_pb2 import GetTrustResponse, TrustFile

_ROOT = "/usr/local/share/ca-certificates/caisson.crt"
_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_HOMES = {"root": "/root", "user": "/home/user"}
# For the clients that bring roots of their own.
_ENV = {
    "AWS_CA_BUNDLE": _BUNDLE,
    "CURL_CA_BUNDLE": _BUNDLE,
    "DENO_CERT": _ROOT,
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": _BUNDLE,
    "HTTPLIB2_CA_CERTS": _BUNDLE,
    "NODE_EXTRA_CA_CERTS": _ROOT,
    "PIP_CERT": _BUNDLE,
    "REQUESTS_CA_BUNDLE": _BUNDLE,
    "SSL_CERT_FILE": _BUNDLE,
}


def trust_for(root_pem: bytes) -> GetTrustResponse:
    root = x509.load_pem_x509_certificate(root_pem)
    keep_env = f'Defaults env_keep += "{" ".join(_ENV)}"\n'.encode()
    files = [
        # From here update-ca-certificates puts it back whenever it rebuilds the bundle.
        TrustFile(path=_ROOT, content=root_pem, mode=0o644),
        TrustFile(path=_BUNDLE, content=root_pem, mode=0o644, append=True),
        TrustFile(path=f"/etc/ssl/certs/{_subject_hash(root)}.0", content=root_pem, mode=0o644),
        # Debian's Java, when it is installed, adds the public roots to the store that it finds.
        TrustFile(path="/etc/ssl/certs/java/cacerts", content=java.key_store(root), mode=0o644),
        TrustFile(path="/etc/sudoers.d/caisson-trust", content=keep_env, mode=0o440),
    ]
    for name, content in nss.database_files(root).items():
        files += [
            TrustFile(path=f"{home}/.pki/nssdb/{name}", content=content, mode=0o600, owner=owner)
            for owner, home in _HOMES.items()
        ]
    return GetTrustResponse(files=files, env=_ENV)


def _subject_hash(root: x509.Certificate) -> str:
    """The name under which OpenSSL looks for a root in a folder."""
    canonical = b"".join(
        # Each part in lower case, without the two bytes that open a short DER sequence.
        x509.Name([x509.NameAttribute(part.oid, str(part.value).lower())]).public_bytes()[2:]
        for part in root.subject
    )
    return hashlib.sha1(canonical, usedforsecurity=False).digest()[3::-1].hex()
