"""E2B's `base`, which stands for the template that the operator has chosen. No I/O."""

from caisson_lib.settings.api import ApiSettings

BASE = "base"


def native_name(name: str, settings: ApiSettings) -> str:
    return settings.e2b_default_template if name.strip() == BASE else name


def e2b_name(name: str, settings: ApiSettings) -> str:
    return BASE if name == settings.e2b_default_template else name
