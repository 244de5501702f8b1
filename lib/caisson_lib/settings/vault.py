"""The `[vault]` table."""

from pathlib import Path

from pydantic import Field

from caisson_lib.settings.section import Section


class VaultSettings(Section):
    # The default is `vault/root-keys.json` in the data directory. Replicas share one file.
    root_key_file: Path | None = None
    # Zero keeps every record.
    audit_retention_days: float = Field(default=0, ge=0, le=36500)
