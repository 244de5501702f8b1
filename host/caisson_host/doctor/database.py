"""What `caisson doctor` says of the server that `database_url` names."""

import asyncio

from caisson_host.model.findings import Finding
from caisson_lib.database.failures import CannotConnectError
from caisson_lib.database.primary import Primary


def database_finding(url: str) -> Finding:
    try:
        notes = asyncio.run(Primary.find(url, "public")).url.notes
    except CannotConnectError as error:
        return Finding("database", "failed", "cannot be used", str(error))
    return Finding("database", "ok", " ".join(("takes writes.", *notes)))
