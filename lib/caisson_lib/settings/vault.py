"""The `[vault]` table."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, SecretStr

from caisson_lib.settings.section import Section


def _check_database_url(url: SecretStr) -> SecretStr:
    if url and not url.get_secret_value().startswith(("postgresql://", "postgres://")):
        raise ValueError("write it as postgresql://USER:PASSWORD@HOST/DATABASE")
    return url


DatabaseSetting = Annotated[SecretStr, AfterValidator(_check_database_url)]


class VaultSettings(Section):
    # In place of the common one, so that the scheduler's login does not open the vault's schema.
    database_url: DatabaseSetting = SecretStr("")
    # The default is `vault/root-keys.json` in the data directory. Replicas share one file.
    root_key_file: Path | None = None
    # Zero removes no record for its age.
    audit_retention_days: float = Field(default=0, ge=0, le=36500)
    # These bound each top-level scope, with all that is below it. Zero is no bound.
    max_audit_records: int = Field(default=100_000, ge=0)
    max_keys: int = Field(default=10_000, ge=0)
    max_secrets: int = Field(default=10_000, ge=0)
    max_scopes: int = Field(default=100_000, ge=0)
