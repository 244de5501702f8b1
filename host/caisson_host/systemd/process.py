"""`caisson up --systemd`: the main process of caisson.service."""

import os
import socket

import click

from caisson_host.installation import processes
from caisson_host.installation.control import say
from caisson_host.installation.launch import Launch
from caisson_host.lifecycle.start import start
from caisson_host.lifecycle.stop import stop
from caisson_host.systemd.control import kept_variables
from caisson_lib.base.home import Home


def run_as_unit() -> None:
    """SIGTERM must already raise KeyboardInterrupt."""
    home = Home.from_environment()
    address = os.environ.pop("NOTIFY_SOCKET", "")
    os.environ.update(kept_variables(home))
    launch = Launch.requested()
    if processes.find(home, processes.SUPERVISOR):
        say("Caisson runs outside this unit. It is stopped, to be started here.")
        stop(home, force=False)
    # A stop amid the start may find sandboxes that have been resumed already.
    try:
        supervisor = start(launch)
        if supervisor is None:
            raise click.ClickException("Another `caisson up` came first.")
        _notify_ready(address)
        if supervisor.wait():
            raise click.ClickException("The supervisor was killed.")
    except KeyboardInterrupt:
        stop(home, force=False)


def _notify_ready(address: str) -> None:
    if address:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(b"READY=1", f"\0{address[1:]}" if address[0] == "@" else address)
