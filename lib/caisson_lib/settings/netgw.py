"""The `[netgw]` table."""

from caisson_lib.settings.section import Section


class NetgwSettings(Section):
    pass
