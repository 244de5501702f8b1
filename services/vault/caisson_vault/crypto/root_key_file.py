"""The root keys on disk, newest first. There is more than one only during a rotation."""

import json
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.service.isolation.helper_client import write_own_file
from caisson_lib.settings import Settings
from caisson_vault.model.envelopes import RootKey

ROOT_KEYS = "root-keys.json"
_VERSION = 1


def root_key_path(settings: Settings) -> Path:
    folder = settings.cluster.tls_dir or settings.home.state("vault")
    return settings.vault.root_key_file or folder / ROOT_KEYS


def read_root_keys(path: Path) -> list[RootKey]:
    try:
        document = json.loads(path.read_bytes())
        keys = [RootKey(bytes.fromhex(text)) for text in document["keys"]]
        if document["version"] == _VERSION and {len(key.material) for key in keys} == {32}:
            return keys
    except OSError as error:
        raise CaissonError(
            Reason.INTERNAL,
            f"Cannot read the root key in {path}: {error.strerror}. Nothing that is stored "
            "opens without it. Restore it from a backup, or set root_key_file under [vault].",
        ) from None
    except (ValueError, KeyError, TypeError):
        pass
    raise CaissonError(
        Reason.INTERNAL, f"{path} is not a root key file of version {_VERSION}. Restore a backup."
    )


def write_root_keys(path: Path, keys: list[RootKey]) -> None:
    document = {"version": _VERSION, "keys": [key.material.hex() for key in keys]}
    try:
        write_own_file(path, json.dumps(document).encode() + b"\n")
    except OSError as error:
        raise CaissonError(
            Reason.WRONG_STATE,
            f"Cannot write the root key to {path}: {error.strerror}. Make its folder writable.",
        ) from None
