"""Generates the blocking SDK, client/caisson/_sync, from client/caisson/_async.

python tools/sync_sdk.py          rewrite it
python tools/sync_sdk.py check    fail if it is stale
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "client/caisson/_async"
TARGET = ROOT / "client/caisson/_sync"
WRITTEN_BY_HAND = {"__init__.py", "lease_renewal.py", "runtime.py"}
REWRITES = [
    (r"\basync (?=def |for |with )|\bawait ", ""),
    (r"\bAsync(?=[A-Z])", ""),
    (r"(?<=Abstract)Async", ""),
    (r"\bcaisson\._async\b", "caisson._sync"),
    (r"\basynccontextmanager\b", "contextmanager"),
    (r"\benter_async_context\b", "enter_context"),
    (r"\bpush_async_callback\b", "callback"),
    (r"\b__a(enter|exit|iter|next)__\b", r"__\1__"),
    (r"\ba(close|closing|read|next|iter|iter_bytes)\b", r"\1"),
]


def ruff(text: str, path: Path, *arguments: str) -> str:
    argv = [sys.executable, "-m", "ruff", *arguments, "--quiet", f"--stdin-filename={path}"]
    return subprocess.run(
        argv, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT
    ).stdout


def generate(source: Path) -> str:
    text, target = source.read_text(), TARGET / source.name
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    header = f"# Generated from _async/{source.name} by tools/sync_sdk.py. Do not edit.\n"
    text = header + "# ruff: noqa: UP028\n" * ("yield" in text) + text
    text = ruff(text, target, "check", "--fix-only", "--extend-fixable=RUF100")
    return ruff(text, target, "format")


def stale() -> dict[Path, str | None]:
    """The right content of each file that differs; None for one that should not exist."""
    names = {path.name for folder in (SOURCE, TARGET) for path in folder.glob("*.py")}
    wrong = {}
    for name in sorted(names - WRITTEN_BY_HAND):
        source, target = SOURCE / name, TARGET / name
        text = generate(source) if source.exists() else None
        if text != (target.read_text() if target.exists() else None):
            wrong[target] = text
    return wrong


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["check"]):
        sys.exit(__doc__)
    for path, content in stale().items():
        if sys.argv[1:]:
            sys.exit(f"{path.relative_to(ROOT)} is stale. Run `python tools/sync_sdk.py`.")
        if content is None:
            path.unlink()
        else:
            path.write_text(content)
