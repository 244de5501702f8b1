"""Removes what netgw made, when it is not running."""

import shutil

from caisson_lib.settings import Settings
from caisson_netgw.namespaces.namespace import unpin
from caisson_netgw.namespaces.records import Records


def remove_all(settings: Settings) -> None:
    records = Records(settings.home)
    for path in list(records.namespaces.glob("*")):
        unpin(path)
    if records.root.exists():
        shutil.rmtree(records.root)
