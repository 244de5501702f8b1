"""The life of a service process.

Each service has a `main.py` with an async context manager `running(settings)`, and a `__main__.py`
that hands it to `run_service`.
"""

import asyncio
import fcntl
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress

import uvloop

from caisson_lib.observability.logs import configure_logs
from caisson_lib.observability.metrics import READY
from caisson_lib.service.telemetry import exported_traces, served_metrics
from caisson_lib.settings import Settings, SettingsError, load_settings

Running = Callable[[Settings], AbstractAsyncContextManager[object]]


def run_service(name: str, running: Running) -> None:
    try:
        settings = load_settings()
    except SettingsError as error:
        sys.exit(str(error))
    configure_logs(name, settings.log_level)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    settings.home.prepare()
    # A second copy would take over the first one's socket, and both would act on the same state.
    lock = os.open(settings.home.runtime / f"{name}.lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"{name} already runs for {settings.home.path}. Stop it with `caisson down`.")
    with exported_traces(name, settings):
        uvloop.run(_until_stopped(name, running, settings))


async def _until_stopped(name: str, running: Running, settings: Settings) -> None:
    stop, this = asyncio.Event(), asyncio.current_task()
    assert this
    # A start may be waiting for a database that never comes.
    _on_signals(this.cancel)
    with suppress(asyncio.CancelledError):
        async with served_metrics(name, settings), running(settings):
            _on_signals(stop.set)
            with READY.track_inprogress():
                await stop.wait()


def _on_signals(action: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, action)
