"""On PYTHONPATH, lets a test run code inside a service, as whoever broke into it could."""

import os
import signal
import sys
import threading
from pathlib import Path


def _answer():
    folder, scope = Path(os.environ["CAISSON_TEST_FAILPOINTS"]), {}
    try:
        exec((folder / "question").read_text(), scope)
        outcome = f"ok {scope.get('answer', '')}"
    except Exception as error:
        outcome = f"{type(error).__name__} {error}"
    (folder / "draft").write_text(outcome)
    (folder / "draft").rename(folder / "answer")


if sys.orig_argv[-1] in ("caisson_api", "caisson_scheduler", "caisson_vault", "caisson_vmm"):
    signal.signal(signal.SIGUSR2, lambda *_: threading.Thread(target=_answer).start())
