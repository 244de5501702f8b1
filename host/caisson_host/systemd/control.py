"""Starts and stops an installation through caisson.service, where that is enabled for it.

Only what runs in the unit is given time to suspend its sandboxes at a shutdown.
"""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import click

from caisson_host.installation import processes
from caisson_host.installation.control import ready_mark, say, start_stop_lock
from caisson_host.installation.launch import Launch
from caisson_host.lifecycle.start import start
from caisson_lib.base.files import write_atomically
from caisson_lib.base.home import DEFAULT_HOME, Home

NAME = "caisson.service"
_PROPERTIES = "ActiveState,Environment,ExecStart,FragmentPath,InvocationID,UnitFileState"
# What the services and their libraries read.
_PASSED_ON = re.compile(r"CAISSON_(?!(HOME|URL|API_KEY)$).*|(AWS_|OTEL_|PG|SSL_CERT_).*")
_PROXIES = ("all_proxy", "http_proxy", "https_proxy", "no_proxy")


@dataclass(frozen=True)
class Unit:
    # None where there is no such unit.
    file: Path | None
    home: Home
    # Whether it starts at boot, and runs `caisson up --systemd`.
    usable: bool
    state: str
    invocation: str

    @classmethod
    def parse(cls, shown: str) -> "Unit":
        """Reads the output of `systemctl show`."""
        lines = (line.partition("=") for line in shown.splitlines())
        values = dict.fromkeys(_PROPERTIES.split(","), "") | {k: v for k, _, v in lines}
        variables = dict(word.partition("=")[::2] for word in shlex.split(values["Environment"]))
        return cls(
            file=Path(values["FragmentPath"]) if values["FragmentPath"] else None,
            home=Home(Path(variables.get("CAISSON_HOME") or DEFAULT_HOME).resolve()),
            usable=values["UnitFileState"] == "enabled" and " --systemd " in values["ExecStart"],
            state=values["ActiveState"],
            invocation=values["InvocationID"],
        )

    @classmethod
    def find(cls) -> "Unit | None":
        """None where systemd does not run, or is out of reach, as from a container."""
        if not Path("/run/systemd/system").is_dir():
            return None
        try:
            return cls.parse(systemctl("show", f"--property={_PROPERTIES}", NAME))
        except (click.ClickException, FileNotFoundError):
            return None

    def serves(self, home: Home) -> bool:
        return self.usable and self.home == home


def systemctl(*arguments: str) -> str:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"`systemctl {' '.join(arguments)}`: {done.stderr.strip()}")
    return done.stdout


def passed_on(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if _PASSED_ON.fullmatch(name) or name.lower() in _PROXIES
    }


def variables_path(home: Home) -> Path:
    """They last, so that a boot does not bring the installation up on another database or store."""
    return home.path / "unit-variables.json"


def kept_variables(home: Home) -> dict[str, str]:
    path = variables_path(home)
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise click.ClickException(
            f"{path} is damaged. Run `caisson up --detach`, with the variables that it should have."
        ) from None


def _keep_variables(home: Home, implied: bool) -> None:
    variables = passed_on(os.environ)
    if config := variables.get("CAISSON_CONFIG"):
        variables["CAISSON_CONFIG"] = os.path.abspath(config)
    if implied:
        asks = any(name.startswith("CAISSON_") for name in variables)
        if not asks or ready_mark(home).exists():
            return
        variables = kept_variables(home) | variables
    write_atomically(variables_path(home), json.dumps(variables).encode())


def start_detached(launch: Launch, insist: bool = False, implied: bool = False) -> None:
    """An `implied` start, as by `caisson run`, takes away none of the unit's variables."""
    home, unit = launch.home, Unit.find()
    if not (unit and unit.serves(home)):
        start(launch, insist)
        return
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with start_stop_lock(home):
        running = processes.find(home, processes.SUPERVISOR)
    # Its VMs need the settings that it had, which the unit may not have.
    crashed_outside = implied and unit.state == "inactive" and ready_mark(home).exists()
    if running or crashed_outside:
        start(launch, insist)
        return
    _keep_variables(home, implied)
    say(f"Starting {NAME}.")
    try:
        systemctl("start", NAME)
    except click.ClickException as error:
        cause = _journal() or error.message
        # It would try again every few seconds.
        systemctl("stop", NAME)
        raise click.ClickException(f"{NAME} did not start.\n{cause}") from None
    say(_journal() or f"Caisson is running, in {home.path}.")


def stop_unit(home: Home) -> None:
    """For after a stop. Waits for the unit to end, and calls off a restart of it."""
    if (unit := Unit.find()) and unit.serves(home):
        systemctl("stop", NAME)


def _journal() -> str:
    """What `up` has said in the unit's latest run."""
    unit = Unit.find()
    if not (unit and unit.invocation):
        return ""
    subprocess.run(["journalctl", "--sync"], capture_output=True)
    query = ["journalctl", "--quiet", "--output=cat", f"_SYSTEMD_INVOCATION_ID={unit.invocation}"]
    lines = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    return "\n".join(line for line in lines if not line.startswith("Still waiting"))
