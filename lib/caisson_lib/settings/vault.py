"""The `[vault]` table."""

from pathlib import Path

from pydantic import Field

from caisson_lib.settings.section import Section


class VaultSettings(Section):
    # The default is `vault/root-keys.json` in the data directory. Replicas share one file.
    root_key_file: Path | None = None
    # Zero removes no record for its age.
    audit_retention_days: float = Field(default=0, ge=0, le=36500)
    # These bound each top-level scope, with all that is below it. Zero is no bound.
    max_audit_records: int = Field(default=100_000, ge=0)
    max_keys: int = Field(default=10_000, ge=0)
    max_secrets: int = Field(default=10_000, ge=0)
    max_scopes: int = Field(default=100_000, ge=0)
