"""Keeps PostgreSQL and the five services running. `caisson up` starts it.

SIGTERM stops them and leaves the VMs, which the next start adopts. Arguments name the processes.
"""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from caisson_host.installation import postgres, processes, service_users
from caisson_host.installation.log_files import log_path, open_log, rotate
from caisson_lib.base.descriptors import readable
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.home import ISOLATED, Home
from caisson_lib.observability.logs import configure_logs

log = logging.getLogger("caisson_host.installation.supervisor")

_STEADY_SECONDS = 10.0
_LONGEST_PAUSE = 5.0


def restart_backoff(quick_exits: int) -> float:
    return min(0.05 * (1 << min(quick_exits, 16)), _LONGEST_PAUSE)


def failures_path(home: Home, name: str) -> Path:
    """Grows by a byte whenever the process gives up by itself."""
    return home.runtime / f"{name}.failures"


async def _run_once(home: Home, name: str) -> int:
    is_postgres = name == processes.POSTGRES
    argv = (
        postgres.command(home) if is_postgres else [sys.executable, "-P", "-m", f"caisson_{name}"]
    )
    env = service_users.environment_for(home, name, os.environ) if name in ISOLATED else None
    with open_log(home, name) as output:
        # Not asyncio's subprocess, which brings a thread and kills its child when dropped.
        child = subprocess.Popen(  # noqa: ASYNC220
            argv,
            env=env,
            stdout=output,
            stderr=output,
            start_new_session=True,
            # The child does it, so that it is on record whenever the supervisor is killed.
            preexec_fn=partial(processes.record_self, home, name),
        )
    log.info("started", extra={"child": name, "pid": child.pid})
    handle = os.pidfd_open(child.pid)
    try:
        await readable(handle)
    finally:
        os.close(handle)
    return child.wait()


async def _keep_running(home: Home, name: str) -> None:
    quick_exits = 0
    while True:
        await failpoint(f"supervisor.start.{name}")
        started = time.monotonic()
        try:
            status = await _run_once(home, name)
            log.warning("ended", extra={"child": name, "status": status})
            if status > 0:
                with failures_path(home, name).open("ab") as failures:
                    failures.write(b".")
        except (OSError, subprocess.SubprocessError, ValueError) as error:
            log.error("cannot start", extra={"child": name, "error": str(error)})
        quick_exits = quick_exits + 1 if time.monotonic() - started < _STEADY_SECONDS else 0
        await asyncio.sleep(restart_backoff(quick_exits))


async def _rotate_logs(home: Home, names: list[str]) -> None:
    while True:
        await asyncio.sleep(2)
        for name in names:
            try:
                rotate(log_path(home, name))
            except OSError as error:
                log.error("cannot rotate", extra={"child": name, "error": str(error)})


async def _supervise(home: Home, names: list[str]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(_keep_running(home, name)) for name in names]
        tasks.append(group.create_task(_rotate_logs(home, [*names, processes.SUPERVISOR])))
        await stop.wait()
        for task in tasks:
            task.cancel()


def main(names: list[str]) -> None:
    home = Home.from_environment()
    configure_logs(processes.SUPERVISOR, "info")
    service_users.make_socket_folders(home)
    asyncio.run(_supervise(home, names))
    processes.stop_services(home)
    log.info("stopped")


if __name__ == "__main__":
    main(sys.argv[1:])
