"""One line of `caisson doctor`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""


def check(name: str, met: object, found: str, problem: str, fix: str) -> Finding:
    return Finding(name, "ok", found) if met else Finding(name, "failed", problem, fix)
