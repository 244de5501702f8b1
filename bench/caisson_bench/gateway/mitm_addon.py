"""Run by mitmdump, in its own environment: the host check and the injection that netgw makes."""

import os
from typing import Any

HOST = os.environ.get("BENCH_HOST", "")
PLACEHOLDER = os.environ.get("BENCH_PLACEHOLDER", "")
SECRET = os.environ.get("BENCH_SECRET", "")


def requestheaders(flow: Any) -> None:
    headers = flow.request.headers
    if flow.client_conn.sni != HOST or headers.get("host") != HOST:
        flow.kill()
    elif PLACEHOLDER in (credentials := headers.get("authorization", "")):
        headers["authorization"] = credentials.replace(PLACEHOLDER, SECRET)
