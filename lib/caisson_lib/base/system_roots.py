"""Where OpenSSL looks for a root that is not in its bundle."""

import os
import ssl
from pathlib import Path


def root_folders() -> list[Path]:
    """SSL_CERT_DIR may be a list, which Python's own `capath` takes for one missing folder."""
    paths = ssl.get_default_verify_paths()
    named = os.environ.get(paths.openssl_capath_env, paths.openssl_capath)
    return [Path(each) for each in named.split(os.pathsep) if os.path.isdir(each)]


def hashed_roots() -> list[Path]:
    """The certificates in those folders, for a process that cannot open them later."""
    return [path for folder in root_folders() for path in folder.glob("[0-9a-f]" * 8 + ".[0-9]")]
