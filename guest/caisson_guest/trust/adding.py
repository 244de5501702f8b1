"""Adds the root to every store of the tree that is this process's root."""

import os
from collections.abc import Mapping
from contextlib import suppress

from caisson_guest.trust import (
    BUNDLE,
    JAVA_OPTIONS,
    NSS_DATABASE,
    ROOT,
    SUBJECT_HASH,
    Trust,
    browsers,
    java,
    shells,
    system_roots,
    variables,
)
from caisson_guest.trust.formats import pem
from caisson_guest.trust.tree import Editor, read


def add(trust: Trust, env: Mapping[str, str], editor: Editor | None = None) -> Mapping[str, str]:
    """Takes the image's variables, and gives the gateway's. A second time, it changes nothing.

    A store that cannot be changed is passed over. Caisson's own folder must be writable.
    """
    editor = editor or Editor()
    (root,) = pem.certificates(trust.root_pem)
    stale = b""
    with suppress(OSError):
        stale = next(
            (der for der in pem.certificates(read(system_roots.ANCHOR)) if der != root), b""
        )
    editor.replace(ROOT, trust.root_pem)
    editor.replace(SUBJECT_HASH, trust.subject_hash.encode())
    for name, content in trust.nss_database.items():
        editor.replace(f"{NSS_DATABASE}/{name}", content)
    system_roots.add(editor, trust, root, stale, env)
    browsers.add(editor, root)
    gateway = variables.WITH_JAVA if java.add(editor, root, stale, env) else variables.PEM_FILES
    shells.add(editor, gateway, variables.merged(gateway, env))
    editor.replace(JAVA_OPTIONS, gateway.get(variables.JAVA, "").encode())
    return gateway


def installed() -> Trust:
    """What this tree was given, to pass on. Its own roots stand for the public ones."""
    names = ("cert9.db", "key4.db")
    if not os.path.exists(JAVA_OPTIONS):
        raise FileNotFoundError(f"The sandbox has lost {JAVA_OPTIONS}. Start a new one.")
    database = {name: read(f"{NSS_DATABASE}/{name}") for name in names}
    return Trust(read(ROOT), read(SUBJECT_HASH).decode(), database, read(BUNDLE))
