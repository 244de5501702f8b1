"""Copies what a proxy writes to the service's log. It can neither read that log nor flood it."""

import json
import logging
import os
from typing import Any

from caisson_lib.base.descriptors import readable
from caisson_netgw.io.token_bucket import TokenBucket

log = logging.getLogger("caisson_netgw.proxy")

_MAX_LINE = 16 << 10
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}


def parse_line(line: bytes) -> tuple[int, str, dict[str, Any]]:
    """Its level, message and other fields. Only a crash writes what is not JSON."""
    try:
        fields = json.loads(line)
        level, message = _LEVELS.get(fields.pop("level"), logging.ERROR), fields.pop("message")
        return (
            level,
            str(message),
            {k: v for k, v in fields.items() if k not in ("time", "service")},
        )
    except (ValueError, LookupError, AttributeError, TypeError, RecursionError):
        return logging.ERROR, line.decode(errors="replace"), {}


async def copy_log(pipe: int, pid: int) -> None:
    """Until the proxy has ended."""
    allowance, rest = TokenBucket(per_second=20, burst=200), b""
    while True:
        await readable(pipe)
        if not (data := os.read(pipe, _MAX_LINE)):
            return
        *lines, rest = (rest[:_MAX_LINE] + data).split(b"\n")
        for line in filter(None, lines):
            if not allowance.take():
                break
            level, message, fields = parse_line(line)
            log.log(level, "%s", message, extra={"proxy": pid, "fields": fields})
