"""The systemd units and the image's definition, as far as they can be checked without running."""

import re
import shutil
import subprocess
import tomllib

from caisson_lib.base.home import Home
from caisson_lib.settings import parse_settings
from tests.support.installation import CAISSON
from tests.system.deploy.release import CHART, CONTROL, ROOT

UNITS = ROOT / "deploy/systemd"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def verify(folder, edit=str):
    assert shutil.which("systemd-analyze"), "Run `apt-get install systemd`."
    for unit in UNITS.glob("*.service"):
        text = unit.read_text().replace("/usr/local/bin/caisson", CAISSON)
        (folder / unit.name).write_text(edit(text))
    names = [unit.name for unit in folder.iterdir() if "@" not in unit.name]
    names += [f"caisson-control@{service}.service" for service in CONTROL]
    command = ["systemd-analyze", "verify", "--man=no", *(f"{folder}/{name}" for name in names)]
    done = subprocess.run(command, capture_output=True, text=True)
    # It also reads the machine's own units.
    lines = [line for line in done.stderr.splitlines() if "caisson" in line]
    # Before 254, systemd ignores this key, and `caisson reset-unit` makes up for it.
    return done.returncode, [line for line in lines if "'DelegateSubgroup'" not in line]


def test_systemd_finds_no_fault(tmp_path):
    assert verify(tmp_path) == (0, [])
    assert verify(tmp_path, lambda text: text.replace("KillMode", "KilMode"))[1]


def test_the_units_commands_and_variables_exist(tmp_path):
    text = "".join(unit.read_text() for unit in UNITS.glob("*.service")).replace("%i", "vault")
    for command in re.findall(r"^Exec\w+=\S+ (.*)", text, re.MULTILINE):
        subprocess.run([CAISSON, *command.split(), "--help"], capture_output=True, check=True)
    variables = dict(re.findall(r"^Environment=(\w+)=(.*)", text, re.MULTILINE))
    settings = parse_settings(Home(tmp_path), "cluster = {scheduler = 's', vault = 'v'}", variables)
    assert str(settings.cluster.tls_dir) == "/etc/caisson/keys/vault"


def test_the_image_has_what_an_install_has():
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    script = (ROOT / "deploy/install.sh").read_text()
    needed = re.search(r'packages=\((.*?) "\$@"', script, re.DOTALL)[1].split()
    assert {*needed, re.search(r"'uv>.*'", script)[0]} <= set(dockerfile.split())
    sent = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for package in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        assert {package, package.partition("/")[0]} & set(sent)


def test_the_chart_names_this_release():
    assert f"appVersion: {PROJECT['project']['version']}\n" in (CHART / "Chart.yaml").read_text()
