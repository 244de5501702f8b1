"""Installs and enables caisson.service for the quickstart, or says why not.

python -m caisson_host.commands.unit_file TEMPLATE PROGRAM
"""

import re
import sys
from pathlib import Path

import click

from caisson_host.commands.installation import on_server
from caisson_host.installation import processes
from caisson_host.installation.control import say
from caisson_host.installation.launch import Launch
from caisson_host.lifecycle.stop import stop
from caisson_host.systemd.control import NAME, Unit, systemctl
from caisson_lib.base.files import write_atomically
from caisson_lib.base.home import Home

# Not under /etc, where an administrator's own copy or mask takes precedence.
FILE = Path("/usr/local/lib/systemd/system", NAME)
_UNFIT = re.compile(r"""[\x00-\x1f\x7f"'`\\$]""")


def unit_text(template: str, program: Path, home: Home) -> str:
    program_word, home_word, variable = (
        '"{}"'.format(str(text).replace("%", "%%"))
        for text in (program, home.path, f"CAISSON_HOME={home.path}")
    )
    return (
        "# Written by deploy/quickstart.sh. Change it with `systemctl edit caisson`.\n"
        + template.replace("[Unit]\n", f"[Unit]\nRequiresMountsFor={program_word} {home_word}\n")
        .replace("[Service]\n", f"[Service]\nEnvironment={variable}\n")
        .replace("=/usr/local/bin/caisson ", f"={program_word} ")
    )


def obstacle(unit: Unit, program: Path, home: Home) -> str:
    """Why the unit cannot be installed, or nothing."""
    if unit.file not in (None, FILE):
        return f"{unit.file} is not the quickstart's"
    if unit.file and unit.home != home and unit.home.path.exists():
        return f"{NAME} belongs to the installation in {unit.home.path}"
    if unfit := [path for path in (program, home.path) if _UNFIT.search(str(path))]:
        return f"a unit cannot name the path {unfit[0]}"
    return ""


def install(template: Path, program: Path) -> None:
    if (unit := Unit.find()) is None:
        return
    launch = Launch.requested()
    home = launch.home
    in_unit = unit.home == home and unit.state not in ("inactive", "failed")
    outside = not in_unit and processes.find(home, processes.SUPERVISOR)
    problem = obstacle(unit, program, home)
    if outside and (current := Launch.current(home)) and current.settings != launch.settings:
        problem = problem or "Caisson already runs with other settings"
    if problem and not in_unit and (outside or not unit.serves(home)):
        say(
            f"Warning: no systemd unit was installed, since {problem}. "
            "Run `caisson down` before a reboot, or running sandboxes lose their memory."
        )
    if problem:
        return
    FILE.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(FILE, unit_text(template.read_text(), program, home).encode())
    FILE.chmod(0o644)
    # This also has systemd read its units again.
    systemctl("enable", NAME)
    if outside:
        stop(home, force=False)
    say(f"{NAME} suspends the sandboxes at a shutdown, and resumes them at boot.")


if __name__ == "__main__":
    try:
        with on_server():
            install(*map(Path, sys.argv[1:]))
    except click.ClickException as error:
        sys.exit(error.message)
