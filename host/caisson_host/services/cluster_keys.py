"""The files that a cluster's control services start from."""

from datetime import timedelta
from pathlib import Path

import click

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.files import write_atomically
from caisson_lib.cluster.certificates import ClusterAuthority, new_key, public_key_of
from caisson_lib.cluster.credentials import (
    AUTHORITY,
    AUTHORITY_KEY,
    KEY,
    Credentials,
    read_authority,
)
from caisson_lib.cluster.identity import CONTROL, Identity, Kind
from caisson_vault.crypto.root_key_file import ROOT_KEYS, read_root_keys, write_root_keys
from caisson_vault.model.envelopes import RootKey


def write_cluster_keys(folder: Path, days: int, add_root_key: bool) -> bool:
    """Keeps every key that is there, and says whether the cluster is new."""
    vault = folder / Kind.VAULT
    is_new = not any((folder / kind / AUTHORITY).exists() for kind in CONTROL)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    vault.mkdir(mode=0o700, exist_ok=True)
    try:
        root_keys = vault / ROOT_KEYS
        kept = read_root_keys(root_keys) if root_keys.exists() or not is_new else []
        if add_root_key or not kept:
            write_root_keys(root_keys, [RootKey(), *kept])
        authority = _new_authority(vault) if is_new else _kept_authority(vault)
    except CaissonError as error:
        raise click.ClickException(error.message) from None
    for kind in CONTROL:
        path = folder / kind / KEY
        key = path.read_bytes() if path.exists() else new_key()
        certificate = authority.certify(Identity(kind), public_key_of(key), timedelta(days=days))
        Credentials(authority.certificate, certificate, key).write(folder / kind)
    return is_new


def _new_authority(vault: Path) -> ClusterAuthority:
    authority = ClusterAuthority.new()
    write_atomically(vault / AUTHORITY_KEY, authority.key)
    write_atomically(vault / AUTHORITY, authority.certificate)
    return authority


def _kept_authority(vault: Path) -> ClusterAuthority:
    try:
        return read_authority(vault)
    except (OSError, ValueError) as error:
        raise click.ClickException(
            f"The authority in {vault} is of no use: {error}. Restore the folder from a backup."
        ) from None
