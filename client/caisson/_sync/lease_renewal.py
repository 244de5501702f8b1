"""Keeps a sandbox for as long as this process needs it, and no longer even if it is killed."""

import logging
import threading
from collections.abc import Generator
from contextlib import closing, contextmanager

from caisson import errors
from caisson._connection.endpoint import Endpoint
from caisson._sync.transport import Transport
from caisson_proto.api.v1.sandbox_pb2 import RenewLeaseRequest, RenewLeaseResponse

log = logging.getLogger("caisson")

LEASE_SECONDS = 15 * 60
RENEWAL_SECONDS = 60.0
ANSWER_SECONDS = 10.0


@contextmanager
def renewing(endpoint: Endpoint, sandbox_id: str, seconds: int) -> Generator[None, None, None]:
    """In a thread, under asyncio too, so that a blocked event loop does not end the sandbox."""
    finished = threading.Event()
    request = RenewLeaseRequest(sandbox_id=sandbox_id, seconds=seconds)
    if seconds:
        arguments = (endpoint, request, finished)
        threading.Thread(target=_renew, args=arguments, name="caisson-lease", daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _renew(endpoint: Endpoint, request: RenewLeaseRequest, finished: threading.Event) -> None:
    # Connections of its own, as the program may close its client's at any moment.
    with closing(Transport(endpoint, timeout=ANSWER_SECONDS, retry_for=0)) as transport:
        while not finished.wait(min(request.seconds / 4, RENEWAL_SECONDS)):
            try:
                transport.call(request, RenewLeaseResponse)
            except errors.SandboxNotFoundError:
                return
            except (errors.CaissonError, OSError) as error:
                log.info("The lease of %s was not renewed: %s", request.sandbox_id, error)
