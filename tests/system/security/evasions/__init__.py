"""What a hostile root guest may try, how each try is judged, and what makes it succeed."""

from tests.system.security.evasions import credentials, hosts, http, names, outages, packets, paths
from tests.system.security.evasions.table import Evasion

EVASIONS: list[Evasion] = [
    evasion
    for module in (packets, names, hosts, http, paths, credentials, outages)
    for evasion in module.table.evasions
]
