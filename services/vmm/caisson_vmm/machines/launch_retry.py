"""Tells a VM that did not come up from other failures of a start, and tries it once more."""

import logging
from collections.abc import Awaitable, Callable

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.error_pb2 import ErrorReason

log = logging.getLogger(__name__)


class LaunchError(CaissonError):
    """The VMM refused or ended, or the guest did not answer."""

    def __init__(self, reason: ErrorReason.ValueType, cause: str) -> None:
        super().__init__(reason, f"The VM did not start: {cause}.")
        self.cause = cause


async def retried(attempt: Callable[[], Awaitable[None]]) -> None:
    """Some of Ubuntu's 6.8 kernels now and then fail a VM's first run as out of memory."""
    try:
        await attempt()
    except LaunchError as error:
        if error.reason == Reason.GUEST_FAULT:  # The caller has waited long enough.
            raise
        log.warning("starting a VM again", extra={"error": error.cause})
        await attempt()
