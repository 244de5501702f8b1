"""The `[scheduler]` table."""

from caisson_lib.settings.section import Section


class SchedulerSettings(Section):
    pass
