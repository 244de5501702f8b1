"""The `[api]` table."""

from caisson_lib.settings.section import Section


class ApiSettings(Section):
    pass
