import os
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_host.commands.unit_file import FILE, obstacle, unit_text
from caisson_host.installation.control import ready_mark
from caisson_host.installation.launch import Launch
from caisson_host.systemd import control
from caisson_host.systemd.control import Unit, kept_variables, passed_on, start_detached
from caisson_lib.base.home import DEFAULT_HOME, Home

TEMPLATE = (Path(__file__).parents[3] / "deploy/systemd/caisson.service").read_text()
HOME = Home(Path(DEFAULT_HOME))
PROGRAM = Path("/home/ada/caisson/.venv/bin/caisson")
SHOWN = f"""\
ExecStart={{ path={PROGRAM} ; argv[]={PROGRAM} up --systemd ; ignore_errors=no ; pid=0 }}
Environment=DELEGATED_UNIT=caisson.service
ActiveState=inactive
FragmentPath={FILE}
UnitFileState=enabled
"""
ABSENT = Unit.parse("Environment=\nActiveState=inactive\nFragmentPath=\nUnitFileState=\n")


def test_only_an_enabled_unit_of_this_release_serves_its_home():
    assert Unit.parse(SHOWN).serves(HOME)
    assert not Unit.parse(SHOWN).serves(Home(Path("/srv/other")))
    assert not Unit.parse(SHOWN.replace("=enabled", "=disabled")).serves(HOME)
    assert not Unit.parse(SHOWN.replace(" --systemd", "")).serves(HOME)
    assert not ABSENT.serves(HOME)


@given(st.text("ab %=é;#", min_size=1))
def test_the_home_is_read_from_quoted_variables(name):
    shown = SHOWN.replace("Environment=", f'Environment=A=1 "CAISSON_HOME=/srv/{name}" ')
    assert Unit.parse(shown).home.path == Path("/srv", name)


def test_settings_and_credentials_are_passed_on_and_nothing_else():
    kept = ["CAISSON_API_PORT", "CAISSON_CONFIG", "AWS_SECRET_ACCESS_KEY", "HTTPS_PROXY"]
    dropped = ["CAISSON_HOME", "CAISSON_API_KEY", "CAISSON_URL", "PATH", "DELEGATED_UNIT"]
    assert list(passed_on(dict.fromkeys(kept + dropped, "x"))) == kept


@pytest.mark.parametrize(
    ("implied", "crashed", "shell", "expected"),
    [
        (True, False, {}, {"CAISSON_A": "kept"}),
        (True, True, {}, {"CAISSON_A": "kept"}),
        (True, True, {"CAISSON_A": "new"}, {"CAISSON_A": "kept"}),
        (True, False, {"CAISSON_B": "new"}, {"CAISSON_A": "kept", "CAISSON_B": "new"}),
        (False, False, {"CAISSON_B": "new"}, {"CAISSON_B": "new"}),
    ],
)
def test_only_up_takes_variables_from_the_unit(
    tmp_path, monkeypatch, implied, crashed, shell, expected
):
    home = Home(tmp_path)
    unit = replace(Unit.parse(SHOWN), home=home, state="failed")
    monkeypatch.setattr(Unit, "find", lambda: unit)
    monkeypatch.setattr(control, "systemctl", lambda *_: "")
    monkeypatch.setattr(Home, "runtime", tmp_path)
    monkeypatch.setattr(os, "environ", {"CAISSON_A": "kept"})
    start_detached(Launch(home, "", os.environ))
    if crashed:
        ready_mark(home).touch()
    monkeypatch.setattr(os, "environ", shell)
    start_detached(Launch(home, "", kept_variables(home) if crashed else shell), implied=implied)
    assert kept_variables(home) == expected


def test_the_unit_names_this_clone_and_home():
    text = unit_text(TEMPLATE, Path("/home/a b/caisson"), Home(Path("/srv/100%")))
    assert "/usr/local/bin" not in text
    assert {
        'ExecStart="/home/a b/caisson" up --systemd',
        'ExecStopPost="/home/a b/caisson" reset-unit %n',
        'Environment="CAISSON_HOME=/srv/100%%"',
        'RequiresMountsFor="/home/a b/caisson" "/srv/100%%"',
    } <= set(text.splitlines())


def test_a_unit_that_is_not_this_installations_is_left_alone(tmp_path):
    ours = Unit.parse(SHOWN)
    assert not obstacle(ABSENT, PROGRAM, Home(tmp_path))
    assert not obstacle(ours, PROGRAM, HOME)
    assert "/etc/" in obstacle(replace(ours, file=Path("/etc/caisson.service")), PROGRAM, HOME)
    assert str(tmp_path) in obstacle(replace(ours, home=Home(tmp_path)), PROGRAM, HOME)
    assert not obstacle(replace(ours, home=Home(tmp_path / "removed")), PROGRAM, HOME)


@pytest.mark.parametrize("name", ["a\nExecStartPre=b", 'a"b', "a$b", "a\\b"])
def test_a_path_that_systemd_would_misread_is_refused(name):
    assert obstacle(ABSENT, Path("/srv", name), HOME)
    assert obstacle(ABSENT, PROGRAM, Home(Path("/srv", name)))
