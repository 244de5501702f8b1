"""Calls to the REST API. Unlike the SDK they repeat nothing, and cost the two cores little."""

import json
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

CLIENTS = 16
# The api closes a connection that has been idle for long.
_REUSE_SECONDS = 2


class Api:
    """Use it inside the cluster's namespace."""

    def __init__(self, port: int, key: str) -> None:
        self._port = port
        self._headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self._own = threading.local()

    def with_key(self, key: str) -> "Api":
        return Api(self._port, key)

    def call(self, method: str, path: str, body: Mapping[str, object] | None = None) -> Any:
        own = self._own
        if time.monotonic() > getattr(own, "good_until", 0):
            own.connection = HTTPConnection("127.0.0.1", self._port, timeout=300)
        sent = None if body is None else json.dumps(body).encode()
        own.connection.request(method, path, sent, self._headers)
        response = own.connection.getresponse()
        text = response.read().decode()
        own.good_until = time.monotonic() + _REUSE_SECONDS
        if response.status != 200:
            raise RuntimeError(f"{method} {path} failed with {response.status}: {text[:500]}")
        return json.loads(text)

    def create(self, asked: Mapping[str, object]) -> dict[str, Any]:
        keyed = {**asked, "idempotency_key": secrets.token_hex(16)}
        sandbox: dict[str, Any] = self.call("POST", "/v1/sandboxes", keyed)["sandbox"]
        return sandbox

    def delete(self, sandbox: Mapping[str, Any]) -> None:
        key = secrets.token_hex(16)
        self.call("DELETE", f"/v1/sandboxes/{sandbox['id']}?idempotency_key={key}")

    def workers(self) -> list[dict[str, Any]]:
        workers: list[dict[str, Any]] = self.call("GET", "/v1/workers").get("workers", [])
        return workers


def at_once(call: Callable[[T], R], items: Iterable[T], clients: int = CLIENTS) -> list[R]:
    threads = ThreadPoolExecutor(clients)
    try:
        return list(threads.map(call, items))
    finally:
        threads.shutdown(cancel_futures=True)
