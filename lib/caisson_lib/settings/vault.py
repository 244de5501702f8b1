"""The `[vault]` table."""

from caisson_lib.settings.section import Section


class VaultSettings(Section):
    pass
