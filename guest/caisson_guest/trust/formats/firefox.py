"""Firefox's policies.json. One that Firefox could not read either is a ValueError."""

import json
from typing import Any


def with_root(content: bytes, path: str) -> bytes:
    document, installed = _parsed(content)
    if path in installed:
        return content
    installed.append(path)
    return json.dumps(document, indent=2).encode() + b"\n"


def without_root(content: bytes, path: str) -> bytes:
    """Empty if the root was all that it had."""
    document, installed = _parsed(content)
    if path not in installed:
        return content
    installed.remove(path)
    policies = document["policies"]
    if not installed:
        del policies["Certificates"]["Install"]
    if not policies["Certificates"]:
        del policies["Certificates"]
    return json.dumps(document, indent=2).encode() + b"\n" if policies else b""


def _parsed(content: bytes) -> tuple[Any, list[object]]:
    try:
        document = json.loads(content.decode() or "{}")
        certificates = document.setdefault("policies", {}).setdefault("Certificates", {})
        installed = certificates.setdefault("Install", [])
    except (AttributeError, RecursionError):
        installed = None
    if not isinstance(installed, list):
        raise ValueError("these are not Firefox's policies")
    return document, installed
