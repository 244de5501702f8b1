"""One GET from a local server, without the SDK, whose imports take longer than the call."""

import http.client
import json
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from caisson._connection.endpoint import find_endpoint

_TIMEOUT_SECONDS = 5


def get(target: str) -> Any:
    """The reply, or None if the SDK has to make the call, with its TLS, proxies and retries."""
    endpoint = find_endpoint()
    url = urlsplit(endpoint.url)
    if url.scheme != "http" or not endpoint.is_local:
        return None
    headers = {"Authorization": f"Bearer {endpoint.api_key}", "User-Agent": "caisson-python"}
    try:
        with closing(http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)) as server:
            server.request("GET", url.path + target, headers=headers)
            response = server.getresponse()
            return json.load(response) if response.status == 200 else None
    except (OSError, ValueError, http.client.HTTPException):
        return None
