"""What a hostile root guest may try, how each try is judged, and what makes it succeed."""

import importlib
import pkgutil

from tests.system.security.evasions.table import Evasion, Table

_MODULES = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
# Outages come last, since they stop services.
_MODULES.sort(key=lambda module: module.__name__.endswith(".outages"))

EVASIONS: list[Evasion] = [
    evasion
    for module in _MODULES
    if isinstance(table := getattr(module, "table", None), Table)
    for evasion in table.evasions
]
