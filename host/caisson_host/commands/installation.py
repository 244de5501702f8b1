"""The commands that run an installation on this host.

The plain client loads this module too, on any system, so server code is imported only when used.
"""

import dataclasses
import json
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import FrameType

import click

from caisson._signal_wakeup import prompt_handlers
from caisson_host.installation import processes
from caisson_lib.base.home import Home

_SERVER_MODULES = ("asyncpg", "grpc", "protovalidate", "pyroute2", "uvicorn")
_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}

config_option = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="The settings file, in place of caisson.toml in the data directory.",
)


def _require_root() -> None:
    remote = "To use an installation elsewhere, set CAISSON_URL and CAISSON_API_KEY."
    if sys.platform != "linux":
        raise click.ClickException(f"Caisson's services run only on Linux. {remote}")
    if os.geteuid() != 0:
        raise click.ClickException(
            'This needs root. Run it with sudo. After `eval "$(sudo caisson env)"`, commands that '
            "work with sandboxes need none."
        )


@contextmanager
def on_server(config: Path | None = None, root: bool = True) -> Iterator[None]:
    if sys.platform == "linux" and not all(map(find_spec, _SERVER_MODULES)):
        raise click.ClickException(
            "This is the plain client, without the services. Install Caisson with its `server` "
            "extra, as in `pip install '.[server]'` in a clone, or set CAISSON_URL and "
            "CAISSON_API_KEY to use an installation elsewhere."
        )
    if root or sys.platform != "linux":
        _require_root()
    from caisson_lib.settings import SettingsError

    if config:
        os.environ["CAISSON_CONFIG"] = str(config)
    # Debian leaves these off the PATH after a plain `su`, and in cron jobs.
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    try:
        yield
    except SettingsError as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        raise click.ClickException(f"{error}. `caisson doctor` may name the cause.") from None


@click.command()
@click.option("--detach", "-d", is_flag=True, help="Return once it runs.")
@click.option("--port", type=click.IntRange(0, 65535), help="The REST port; 0 takes any free one.")
@click.option("--systemd", is_flag=True, help="Run as the main process of caisson.service.")
@config_option
def up(detach: bool, port: int | None, systemd: bool, config: Path | None) -> None:
    """Start Caisson on this host."""
    with on_server(config):
        from caisson_host.installation.launch import Launch
        from caisson_host.lifecycle.start import start
        from caisson_host.systemd.control import start_detached
        from caisson_host.systemd.process import run_as_unit

        if port is not None:
            os.environ["CAISSON_API_PORT"] = str(port)
        _take_signals_as_ctrl_c()
        if systemd:
            run_as_unit()
            return
        launch, insist = Launch.requested(), port is not None or config is not None
        if detach:
            start_detached(launch, insist)
        elif supervisor := start(launch, insist):
            _stay_in_foreground(launch.home, supervisor)


def _take_signals_as_ctrl_c() -> None:
    # SIGINT too, which a shell ignores for a job that it starts with `&`.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def _stay_in_foreground(home: Home, supervisor: "subprocess.Popen[bytes]") -> None:
    from caisson_host.installation.control import say
    from caisson_host.lifecycle.stop import stop

    try:
        with prompt_handlers():
            say("Press Ctrl-C to suspend the sandboxes and stop.")
            if supervisor.wait():
                raise click.ClickException("The supervisor was killed. Run `caisson up` again.")
    except KeyboardInterrupt:
        stop(home, force=False)


@click.command()
@click.option("--force", is_flag=True, help="Stop even if a sandbox cannot be suspended.")
def down(force: bool) -> None:
    """Suspend the sandboxes and stop Caisson."""
    with on_server():
        from caisson_host.lifecycle.stop import stop
        from caisson_host.systemd.control import stop_unit

        _take_signals_as_ctrl_c()
        home = Home.from_environment()
        stop(home, force)
        stop_unit(home)


@click.command()
@click.argument("service", type=click.Choice(processes.SERVICES))
@config_option
def serve(service: str, config: Path | None) -> None:
    """Run one service in the foreground, without the supervisor."""
    with on_server(config, root=service in ("vmm", "netgw")):
        os.execv(sys.executable, [sys.executable, "-P", "-m", f"caisson_{service}"])


@click.command()
@click.option("--trial", is_flag=True, help="Also run a real sandbox, and print a bug report.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@config_option
def doctor(trial: bool, as_json: bool, config: Path | None) -> None:
    """Check this host, and name the fix for each problem.

    The trial takes a sandbox through a command, a file, the gateway, suspend, resume and fork. It
    uses an installation of its own, and keeps only the images that it had to build.
    """
    if trial:
        _trial(as_json, config)
        return
    with on_server(config, root=False):
        from caisson_host.doctor.diagnosis import diagnose

        findings = list(diagnose())
    if as_json:
        click.echo(json.dumps([dataclasses.asdict(finding) for finding in findings], indent=2))
    else:
        width = max(len(finding.name) for finding in findings)
        for finding in findings:
            status = click.style(f"{finding.status:<7}", fg=_COLOURS[finding.status])
            advice = f". {finding.fix}" if finding.fix else ""
            click.echo(f"{status}  {finding.name:<{width}}  {finding.detail}{advice}")
    if any(finding.status == "failed" for finding in findings):
        sys.exit(1)


def _trial(as_json: bool, config: Path | None) -> None:
    with on_server(config):
        from caisson_host.trial.run import run_trial

        _take_signals_as_ctrl_c()
        report = run_trial()
    click.echo(report.as_json() if as_json else report.as_text())
    if not report.passed:
        sys.exit(130 if any(step.status == "interrupted" for step in report.steps) else 1)


@click.command()
def env() -> None:
    """Print the variables that clients need: eval "$(sudo caisson env)".

    On a host with no installation, E2B's variables follow CAISSON_URL and CAISSON_API_KEY.
    """
    from caisson_host.installation.client_variables import client_variables

    for name, value in client_variables(Home.from_environment()).items():
        click.echo(f"export {name}={shlex.quote(value)}")


def ensure_running() -> None:
    """Starts the installation in the background unless it runs. Writes only to stderr."""
    _require_root()
    from caisson_host.installation.control import ready_mark, say

    home = Home.from_environment()
    if ready_mark(home).exists() and processes.find(home, processes.SUPERVISOR):
        return
    with on_server():
        from caisson_host.installation.launch import Launch
        from caisson_host.systemd.control import start_detached

        say("Starting Caisson. It stays up until `caisson down`.")
        # After a crash it goes on with the settings that it had.
        crashed = Launch.current(home) if ready_mark(home).exists() else None
        start_detached(crashed or Launch.requested(), implied=True)
