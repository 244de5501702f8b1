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
from pathlib import Path

import uvloop

from caisson_lib.base.home import ISOLATE
from caisson_lib.observability.logs import configure_logs
from caisson_lib.observability.metrics import READY
from caisson_lib.service.isolation import user
from caisson_lib.service.isolation.enter import Loop, isolate
from caisson_lib.service.isolation.helper_client import Helper
from caisson_lib.service.telemetry import exported_traces, served_metrics
from caisson_lib.settings import Settings, SettingsError, load_settings

Running = Callable[[Settings], AbstractAsyncContextManager[object]]


def run_service(
    name: str, running: Running, own_files: Callable[[Settings], list[Path]] = lambda _: []
) -> None:
    """`own_files` are all that a control service writes, which it does with `write_own_file`."""
    try:
        settings = load_settings()
    except SettingsError as error:
        sys.exit(str(error))
    configure_logs(name, settings.log_level)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    settings.home.prepare()
    # A second copy would take over the first one's socket, and both would act on the same state.
    lock = os.open(settings.home.runtime / f"{name}.lock", os.O_CREAT | os.O_RDONLY, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"{name} already runs for {settings.home.path}. Stop it with `caisson down`.")
    if os.environ.pop(ISOLATE, ""):
        try:
            isolate(name, settings, own_files(settings))
        except OSError as error:
            sys.exit(f"{name} cannot change to a user of its own: {error}. Run `caisson doctor`.")
    with exported_traces(name, settings):
        loop = Loop if Helper.current else uvloop.new_event_loop
        uvloop.run(_until_stopped(name, running, settings), loop_factory=loop)


async def _until_stopped(name: str, running: Running, settings: Settings) -> None:
    stop, this = asyncio.Event(), asyncio.current_task()
    assert this
    # A start may be waiting for a database that never comes.
    _on_signals(this.cancel)
    with suppress(asyncio.CancelledError):
        async with served_metrics(name, settings), running(settings):
            _on_signals(stop.set)
            if helper := Helper.current:
                user.finish()
                # The supervisor then starts both again.
                asyncio.get_running_loop().add_reader(helper.ended, stop.set)
            with READY.track_inprogress():
                await stop.wait()


def _on_signals(action: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, action)
