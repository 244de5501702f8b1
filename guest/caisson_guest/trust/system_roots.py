"""The system's own roots, wherever Debian, Alpine, Red Hat, SUSE and Arch keep them."""

import os
from collections.abc import Mapping
from contextlib import suppress

from caisson_guest.trust import BUNDLE, ROOT, Trust, variables
from caisson_guest.trust.formats import pem, section
from caisson_guest.trust.tree import Editor, read

ANCHOR = "/usr/local/share/ca-certificates/caisson.crt"
# By the folder that shows the layout. Its tool rebuilds every store from the anchors.
_OTHER_ANCHORS = {
    "/etc/pki/ca-trust": "/etc/pki/ca-trust/source/anchors/caisson.crt",
    "/etc/pki/trust": "/etc/pki/trust/anchors/caisson.crt",
    "/etc/ca-certificates/trust-source": "/etc/ca-certificates/trust-source/anchors/caisson.crt",
}
_DEBIAN_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# An image with a layout of its own may have Debian's name too, as a copy that nothing updates.
_BUNDLES = (
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/var/lib/ca-certificates/ca-bundle.pem",
    _DEBIAN_BUNDLE,
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/tls/cert.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs/ca-bundle.crt",
)
_BUNDLE_WITH_USES = "/etc/pki/ca-trust/extracted/openssl/ca-bundle.trust.crt"
# An image that sets one of these has chosen its roots, and the gateway's must be among them.
_OTHER_VARIABLES = (
    *("CARGO_HTTP_CAINFO", "CONDA_SSL_VERIFY", "GIT_SSL_CAINFO", "NIX_SSL_CERT_FILE"),
    *("NPM_CONFIG_CAFILE", "npm_config_cafile"),
)


def add(editor: Editor, trust: Trust, root: bytes, stale: bytes, env: Mapping[str, str]) -> None:
    """`stale` is the root of an earlier authority, if the tree has one."""
    bundles = _contents(_BUNDLES, stale)
    main = next((path for path, text in bundles.items() if pem.has_other(text, root)), "")
    source = bundles[main] if main else trust.public_roots_pem
    if not bundles:
        bundles[_DEBIAN_BUNDLE] = b""
    for path, content in bundles.items():
        if not pem.has_other(content, root):
            bundles[path] = section.first_in(content, _others(source, root))
    named = [env.get(name, "") for name in (*variables.PEM_FILES, *_OTHER_VARIABLES)]
    main = main or next(iter(bundles))
    for path, content in (_contents((_BUNDLE_WITH_USES, *named), stale) | bundles).items():
        with suppress(OSError):
            editor.write(path, pem.with_root(content, root))
    if os.path.isfile(main):
        editor.replace(BUNDLE, main)
    else:
        editor.replace(BUNDLE, pem.with_root(_others(source, root), root))
    others = [anchor for sign, anchor in _OTHER_ANCHORS.items() if os.path.isdir(sign)]
    for anchor in (ANCHOR, *others):
        with suppress(OSError):
            editor.replace(anchor, trust.root_pem)
    with suppress(OSError):
        editor.replace(f"/etc/ssl/certs/{trust.subject_hash}.0", ROOT)


def _others(bundle: bytes, root: bytes) -> bytes:
    """Written anew, so that they bring no comments, and no section of the bundle's."""
    return b"".join(pem.block(each) for each in pem.certificates(bundle) if each != root)


def _contents(paths: tuple[str, ...], stale: bytes) -> dict[str, bytes]:
    """Of those that are there, each under the first of its names."""
    contents, seen = {}, set()
    for path in dict.fromkeys(paths):
        with suppress(OSError, ValueError):
            if os.path.isabs(path) and (inode := os.stat(path).st_ino) not in seen:
                seen.add(inode)
                contents[path] = pem.without_root(read(path), stale) if stale else read(path)
    return contents
