"""Chromium and Firefox, which read neither the system's bundle nor a variable.

Chromium reads an NSS database in its user's home, and that can name a second one. So each home,
and the skeleton of new ones, gets a few lines that name ours, and keeps the roots that it has.
"""

import binascii
import glob
import os
from contextlib import suppress

from caisson_guest.trust import NSS_DATABASE, ROOT
from caisson_guest.trust.formats import firefox, section
from caisson_guest.trust.homes import homes
from caisson_guest.trust.tree import Editor, read

# Chromium takes the first if it is there. Since version 146 it makes the second.
_DATABASES = (".pki/nssdb", ".local/share/pki/nssdb")
_MODULE = f"""\
library=libsoftokn3.so
name=Caisson
parameters=configdir='sql:{NSS_DATABASE}' flags=readOnly dbTokenDescription='Caisson'

""".encode()
# These reach an account with any home, but the headless shell reads no policies.
_CHROMIUM_POLICIES = ("/etc/chromium/policies/managed", "/etc/opt/chrome/policies/managed")
_FIREFOX_POLICIES = "/etc/firefox/policies/policies.json"
_FIREFOX_OWN_POLICIES = ("/usr/lib*/firefox*", "/opt/firefox*")


def add(editor: Editor, root: bytes) -> None:
    for path in module_lists():
        with suppress(OSError):
            editor.write(path, section.first_in(read(path), _MODULE))
    policy = b'{"CACertificates": ["%s"]}\n' % binascii.b2a_base64(root, newline=False)
    for folder in _CHROMIUM_POLICIES:
        with suppress(OSError):
            editor.replace(f"{folder}/caisson.json", policy)
    with suppress(OSError, ValueError):
        _add_to_firefox(editor)


def module_lists() -> list[str]:
    lists = []
    for home in (*homes(), "/etc/skel"):
        there = [name for name in _DATABASES if os.path.isdir(f"{home}/{name}")]
        lists += [f"{home}/{name}/pkcs11.txt" for name in there or _DATABASES[:1]]
    return lists


def _add_to_firefox(editor: Editor) -> None:
    """Firefox reads one file alone, so one made for the root must not hide the image's."""
    patterns = (f"{folder}/distribution/policies.json" for folder in _FIREFOX_OWN_POLICIES)
    paths = [path for pattern in patterns for path in glob.glob(pattern)]
    if paths and not firefox.without_root(read(_FIREFOX_POLICIES), ROOT):
        editor.replace(_FIREFOX_POLICIES, None)
    else:
        paths = [_FIREFOX_POLICIES]
    for path in paths:
        editor.write(path, firefox.with_root(read(path), ROOT))
